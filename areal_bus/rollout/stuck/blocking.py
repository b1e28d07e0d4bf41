"""A thread that acts while the user's code blocks the event loop, and interrupts it in the end."""

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager
from types import FrameType
from typing import Any, NoReturn

import structlog

from areal_bus.config.schema import BusConfig
from areal_bus.rollout.stuck import stacks, watch
from areal_bus.rollout.stuck.watch import Interrupted, Loop, Step

log = structlog.get_logger()
_INTERRUPT = signal.SIGURG  # not SIGALRM, which libraries such as math_verify use for their own time limits
_PATIENCE_S = 2.0  # between interrupts
WhileBlocked = Callable[[], Coroutine[Any, Any, object]]


def stack_of(step: Step) -> stacks.Stack:
    return stacks.of_a_thread(sys._current_frames()[threading.main_thread().ident or 0], step.called_from)


def exit_now(reason: str, status: int) -> NoReturn:
    log.error(f"exiting with no tear-down: {reason}")
    sys.stderr.flush()
    os._exit(status)


class BlockingGuard:
    """`while_blocked` runs on the thread's own loop, and is cancelled when the main loop runs again."""

    def __init__(self, loop: Loop, bus: BusConfig, while_blocked: WhileBlocked | None) -> None:
        self._loop, self._bus, self._while_blocked = loop, bus, while_blocked
        self._tick_s = min(bus.heartbeat_s, 1) / 4
        self._ticked_at = time.monotonic()
        self._is_running = False
        self.is_tearing_down = False  # then the process is already ending, and may take its time

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with ExitStack() as undo:
            undo.callback(signal.signal, _INTERRUPT, signal.signal(_INTERRUPT, self._interrupt))
            # A runaway regular expression keeps the GIL from our thread, except in a signal's handler.
            undo.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, lambda *_: None))
            signal.siginterrupt(signal.SIGVTALRM, False)
            self._is_running, self._loop.cpu_timer_s = True, self._tick_s
            self._tick()
            thread = threading.Thread(target=lambda: asyncio.run(self._guard()), name="watchdog", daemon=True)
            thread.start()
            try:
                yield
            finally:
                self._is_running, self._loop.cpu_timer_s = False, 0.0
                thread.join()

    def _tick(self) -> None:
        self._ticked_at = time.monotonic()
        if self._is_running:
            asyncio.get_running_loop().call_later(self._tick_s, self._tick)

    async def _guard(self) -> None:
        while self._is_running:
            await asyncio.sleep(self._tick_s)
            ticked_at = self._ticked_at
            if not self._loop.step or time.monotonic() - ticked_at < 3 * self._tick_s:
                continue
            stand_in = None if self.is_tearing_down else self._while_blocked
            standing_in = asyncio.create_task(stand_in()) if stand_in else None
            while self._is_running and self._ticked_at == ticked_at:  # several episodes may block in a row
                if (step := self._loop.step) and not self._loop.has_no_limits:
                    self._act_on(step)
                await asyncio.sleep(self._tick_s)
            if standing_in:
                standing_in.cancel()

    def _act_on(self, step: Step) -> None:
        if step.seconds > step.watch.limit_s + self._bus.stall_s + 2 * _PATIENCE_S:
            exit_now(f"{step.watch.name} cannot be interrupted{stacks.place(stack_of(step))}", 1)
        if self._is_due(step):
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _is_due(self, step: Step) -> bool:
        return step.seconds > step.watch.limit_s + step.interrupts * _PATIENCE_S

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        """The signal's handler. It runs on the main thread, inside the call that blocks."""
        step = self._loop.step
        if not (step and frame and self._is_due(step)) or frame.f_code.co_filename == watch.__file__:
            return
        stack = stacks.of_a_thread(frame, step.called_from)
        step.interrupts += 1
        step.interrupted_at = step.interrupted_at or stack
        if step.interrupts > 1:  # a bare `except:` has swallowed the first, so raise from inside it too
            for users_frame, _line in stacks.users_part(stack):
                users_frame.f_trace = _raise_at_the_next_line
            sys.settrace(lambda *_: None)
        raise Interrupted(f"it blocked the event loop for {step.watch.limit_name}")


def _raise_at_the_next_line(_: FrameType, event: str, __: object) -> Any:
    if event == "line":
        raise Interrupted
    return _raise_at_the_next_line

"""A grader's event loop, on which many calls of async rewards are in flight, each with a clock of its own.

A call's clock stands still while the loop runs another call, so one that blocks costs the others no time.
So it does while the call queues for a lock or a semaphore, with which a reward limits its own calls.
A blocked loop cannot report anything. So before each step it leaves a note, which the pool can read, of
whose step it is and when to give up on it.
"""

import asyncio
import mmap
import struct
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import psutil

from areal_bus.rewards.jobs import Fields
from areal_bus.system.proc import proc_is_ours

NOTE = struct.Struct("qd")  # a call's number, and a time on the monotonic clock
NOBODY = -1
LOOK_EVERY_S = 0.05
_GRACE_S = 1.0  # for a step that starts as its call's time ends, and for a cancelled call to clean up
_LONG_STEP_S = 0.1
_ACQUIRING = (asyncio.Lock.acquire.__code__, asyncio.Semaphore.acquire.__code__)


@dataclass(eq=False)
class _Call:
    number: int
    blocking_s: float
    left_s: float  # its limit, less its own steps
    started_at: float  # on the loop's idle clock
    long_steps_s: float  # of the loop when it started, and its own since
    is_late: bool = False
    has_ended: bool = False
    threads: set[Future[Any]] = field(default_factory=set)
    locks: set[asyncio.Future[Any]] = field(default_factory=set)  # a future for each that it queues for


_owner: ContextVar[_Call | None] = ContextVar("call", default=None)  # a call's own tasks inherit it


class _Threads(ThreadPoolExecutor):
    """For `asyncio.to_thread`. The default has a few threads, and calls would time out waiting for one."""

    def __init__(self) -> None:
        super().__init__(max_workers=sys.maxsize)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(function, *args, **kwargs)
        if call := _owner.get():
            call.threads.add(future)
            future.add_done_callback(call.threads.discard)
        return future


class CallLoop(asyncio.SelectorEventLoop):
    def __init__(self, note_path: str, longest_step_s: float) -> None:
        super().__init__()
        self.set_default_executor(_Threads())
        self._longest_step_s = longest_step_s + _GRACE_S
        self._steps_s = self._long_steps_s = self._lock_passed_at = 0.0
        self._calls: dict[_Call, asyncio.Future[None]] = {}  # each with a future that ends the wait for it
        self._abandoned: set[asyncio.Task[bool]] = set()
        with Path(note_path).open("r+b") as file:
            self._note = mmap.mmap(file.fileno(), NOTE.size)
        self._leave_note(NOBODY, self._longest_step_s)

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        """Every step of every task passes through here."""
        return super().call_soon(self._step, callback, args, context=context)

    def create_future(self) -> asyncio.Future[Any]:
        """Every wait for a lock or a semaphore starts here."""
        future = super().create_future()
        if (call := _owner.get()) and sys._getframe(1).f_code in _ACQUIRING:
            call.locks.add(future)
            future.add_done_callback(call.locks.discard)
            future.add_done_callback(self._note_a_passed_lock)
        return future

    async def keep_time(self) -> NoReturn:
        now = self._idle_clock()
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            before, now = now, self._idle_clock()
            for call, over in self._calls.items():
                # No holder keeps a lock beyond its limit, so a queue that stands for longer is a deadlock.
                stood_s = now - max(self._lock_passed_at, call.started_at)
                if call.locks and stood_s < self._longest_step_s:
                    call.left_s += now - max(before, call.started_at)
                if self._left_s(call) < 0 and not over.done():
                    over.set_result(None)

    async def call(
        self, job: Fields, do: Callable[[Fields], Awaitable[Fields]], send: Callable[[Fields], None]
    ) -> None:
        """Send the job's reply, or that it is late, without waiting for a call that ignores cancellation."""
        number, limit_s = job["number"], job["limit_s"]
        call = _Call(number, limit_s, limit_s + job["waiting_s"], self._idle_clock(), self._long_steps_s)
        over = self._calls[call] = self.create_future()

        async def run() -> bool:
            """It replies in its last step, because the loop's next step may block or crash."""
            _owner.set(call)
            try:
                await asyncio.sleep(0)  # so that the next step starts with its owner known
                reply = await do(job)
                if is_in_time := not call.is_late and self._left_s(call) >= 0:
                    held_up = self._long_steps_s - call.long_steps_s > _LONG_STEP_S / 2
                    send(reply | {"number": number, "was_held_up": held_up})
                return is_in_time
            finally:
                call.has_ended = True
                if not over.done():
                    over.set_result(None)

        task = self.create_task(run())
        await over
        del self._calls[call]
        if task.done() and task.result():
            return
        send({"number": number, "is_late": True})
        call.is_late, call.left_s = True, limit_s
        self._abandoned.add(task)  # a loop keeps only weak references
        task.add_done_callback(self._abandoned.discard)
        task.cancel()
        await asyncio.wait([task], timeout=_GRACE_S)
        if not task.done() or call.threads or (proc_is_ours() and psutil.Process().children()):
            send({"left_behind": True})

    def _step(self, callback: Callable[..., Any], args: tuple[Any, ...]) -> None:
        call, started = _owner.get(), time.monotonic()
        if call and call.has_ended:  # a task that it left running, which may serve every call
            call = None
        if call and call.is_late:  # all its steps together get the limit once more, however long it waits
            self._leave_note(call.number, call.left_s)
        elif call:
            allowed_s = min(self._left_s(call), call.blocking_s)
            self._leave_note(call.number, max(allowed_s, min(_GRACE_S, call.blocking_s)))
        else:
            self._leave_note(NOBODY, self._longest_step_s)
        callback(*args)
        self._leave_note(NOBODY, self._longest_step_s)
        took_s = time.monotonic() - started
        long_s = took_s if took_s > _LONG_STEP_S else 0.0
        self._steps_s += took_s
        self._long_steps_s += long_s
        if call:
            call.left_s -= took_s
            call.long_steps_s += long_s

    def _note_a_passed_lock(self, wait: asyncio.Future[Any]) -> None:
        if not wait.cancelled():
            self._lock_passed_at = self._idle_clock()

    def _idle_clock(self) -> float:
        """It runs only between steps. A call's time is this, and its own steps."""
        return time.monotonic() - self._steps_s

    def _left_s(self, call: _Call) -> float:
        return call.left_s - (self._idle_clock() - call.started_at)

    def _leave_note(self, number: int, allowed_s: float) -> None:
        self._note[:] = NOTE.pack(number, time.monotonic() + allowed_s)

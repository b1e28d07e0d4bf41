"""One episode, set-up or tear-down: its tasks, and giving it up."""

import asyncio
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Self, TypeVar

from areal_bus.errors import RunFailed, first_cause
from areal_bus.rollout.stuck import stacks
from areal_bus.rollout.stuck.clocks import IdleClock, LoopTime

T = TypeVar("T")
CLEAN_UP_S = 30.0  # the most that cancelled code gets for its `finally` blocks
# The watch that a new task belongs to.
current_watch: ContextVar["Watch | None"] = ContextVar("current_watch", default=None)


class WorkflowFailed(RunFailed):
    """The user's code was given up. The message says why and where."""

    def __init__(self, message: str, stack: str) -> None:
        super().__init__(message)
        self.stack = stack


class Interrupted(BaseException):
    """Raised in code that is given up. Not an Exception, so that its own retries do not catch it."""


@dataclass
class Step:
    """A coroutine's run from one `await` to the next, during which the loop does nothing else."""

    watch: "Watch"
    called_from: FrameType
    started_at: float
    interrupts: int = 0
    interrupted_at: stacks.Stack | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started_at


@dataclass
class Loop:
    """What all the watches of an event loop share."""

    time: LoopTime = field(default_factory=LoopTime)
    step: Step | None = None  # the one that is running
    cpu_timer_s: float = 0.0  # the CPU time after which a step gets SIGVTALRM, or 0. See blocking.py.
    has_no_limits: bool = False  # a person is debugging


class Watch:
    """Runs the user's code, and gives it up if it exits or makes no progress for `limit_s`."""

    def __init__(
        self, name: str, limit_s: float, limit_name: str, loop: Loop, report: Callable[[str], None]
    ) -> None:
        self.name, self.limit_s, self.limit_name, self.loop = name, limit_s, limit_name, loop
        self.clock = IdleClock(loop.time)
        self.steps: Steps | None = None  # of what `run` is running
        self._report, self._clean_up_s = report, min(limit_s, CLEAN_UP_S)
        self._failure: WorkflowFailed | None = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A wait for us does not count, and its end is progress."""
        outer_watch = current_watch.get()
        current_watch.set(None)  # a task that the engine starts is not the user's
        try:
            with self.clock.waiting():
                yield
        finally:
            current_watch.set(outer_watch)

    async def run_in_own_task(self, start: Callable[[], Awaitable[T]]) -> T:
        """As `run`, but whatever the code does to its task is not done to the caller's."""
        task = asyncio.create_task(self.run(start, asyncio.current_task()))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.cancel()
            self._close_later()
            await asyncio.gather(task, return_exceptions=True)
            raise

    async def run(self, start: Callable[[], Awaitable[T]], caller: asyncio.Task[Any] | None = None) -> T:
        """An Exception and the caller's cancellation pass through. Any other end is a WorkflowFailed."""

        async def call() -> T:
            return await start()

        task = asyncio.current_task()
        assert task
        cancellations = 0 if caller else task.cancelling()  # a tear-down runs in a task that is cancelled
        self._task, caller, outer_watch = task, caller or task, current_watch.get()
        self.steps = Steps(call(), self)
        current_watch.set(self)
        self._check_progress()
        try:
            result: T = await self.steps
        except BaseException as error:
            if not self._failure and (isinstance(error, Exception) or caller.cancelling() > cancellations):
                raise
            self.fail_for(error)
        finally:
            self.steps = None
            self._timer.cancel()
            current_watch.set(outer_watch)
        if self._failure:
            raise self._failure
        return result

    def fail_for(self, error: BaseException) -> None:
        cause = first_cause(error)
        match cause:
            case asyncio.CancelledError():
                what = "got CancelledError from something that it awaited"
            case SystemExit():
                what = f"called sys.exit({cause.code!r:.200})"
            case _:
                what = f"raised {cause!r:.200}"
        self.fail(what, stacks.of_an_error(cause))

    def fail(self, what: str, stack: stacks.Stack) -> None:
        """Once `run` has returned, a task that it left behind costs nothing, and is only reported."""
        if self._failure:
            return
        if not self.steps:
            self._report(f"a task that {self.name} left running {what}{stacks.place(stack)}")
            return
        summary = f"{self.name} was given up: it {what}{stacks.place(stack)}"
        self._failure = WorkflowFailed(summary, stacks.formatted(stack)[-3000:])
        self._report(summary)
        asyncio.get_running_loop().call_soon(self._cancel)

    def _check_progress(self) -> None:
        # Behind a lock it has longer, so that a stuck episode that holds the lock is given up first.
        limit_s = self.limit_s + (self.limit_s + self._clean_up_s if self.clock.is_queued else 0)
        if (left_s := limit_s - self.clock.idle_s) <= 0 and not self.loop.has_no_limits:
            self.fail(f"made no progress for {self.limit_name}", stacks.of_a_coroutine(self.steps))
        delay_s = max(min(left_s, self.limit_s / 4), 0.1)
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._check_progress)

    def _cancel(self) -> None:
        if self.steps:
            self._task.cancel()
            self._close_later()

    def _close_later(self) -> None:
        asyncio.get_running_loop().call_later(self._clean_up_s, self._close)

    def _close(self) -> None:
        """Only now do its other tasks end: the first episode may have started one that all of them use."""
        if self.steps:
            self.steps.is_closing = True
            self._task.cancel()
            close_tasks([task for task, watch in watched_tasks().items() if watch is self])


class Steps(Coroutine[Any, Any, Any]):
    """A user's coroutine, of which each step is timed, and which cannot end the process."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], watch: Watch) -> None:
        self._coroutine, self.watch = coroutine, watch
        self.is_closing = False  # it has ignored a cancellation, so it is not resumed again
        self._is_queued = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # asyncio and anyio read cr_frame and the like

    def __await__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        return self._step("send", value)

    def throw(self, *error: Any) -> Any:
        return self._step("throw", *error)

    def close(self) -> None:
        with suppress(RuntimeError):  # it has swallowed GeneratorExit too
            self._coroutine.close()
        # Python closes it once more when it is freed, which must happen now, while this step is timed.
        self._coroutine = None  # type: ignore[assignment]

    def _step(self, method: str, *arguments: Any) -> Any:
        watch, loop = self.watch, self.watch.loop
        if self._is_queued:
            watch.clock.leave_queue(has_the_lock=method == "send")
        watch.clock.begin_step()
        step = loop.step = Step(watch, sys._getframe(), time.monotonic())
        if loop.cpu_timer_s:
            signal.setitimer(signal.ITIMER_VIRTUAL, loop.cpu_timer_s, 0.005)
        try:
            if self.is_closing:
                self.close()
                raise asyncio.CancelledError
            return getattr(self._coroutine, method)(*arguments)
        except (SystemExit, KeyboardInterrupt) as error:  # asyncio would let these two end the loop
            watch.fail_for(error)
            raise Interrupted(repr(error)) from error
        finally:
            loop.step = None  # first, so that no interrupt lands in what follows
            if step.interrupts > 1:
                sys.settrace(None)  # which blocking.py has set
            if loop.cpu_timer_s:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            watch.clock.end_step()
            self._is_queued = stacks.waits_for_a_lock(self._coroutine)
            if self._is_queued:
                watch.clock.join_queue()
            if step.interrupted_at is not None:
                watch.fail(f"blocked the event loop for {watch.limit_name}", step.interrupted_at)
            del step  # it refers to this frame


def watched_tasks() -> dict[asyncio.Task[Any], Watch]:
    """The unfinished tasks that the user's code has started."""
    return {task: steps.watch for task in asyncio.all_tasks() if isinstance(steps := task.get_coro(), Steps)}


def close_tasks(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        if isinstance(steps := task.get_coro(), Steps):
            steps.is_closing = True
        task.cancel()

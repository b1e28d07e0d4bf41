"""All the watches of a process, and what `status` says of them."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

import structlog

from areal_bus.config.schema import Config
from areal_bus.rollout.stuck import stacks
from areal_bus.rollout.stuck.blocking import BlockingGuard, WhileBlocked, stack_of
from areal_bus.rollout.stuck.thread_pool import ThreadPool
from areal_bus.rollout.stuck.watch import (
    CLEAN_UP_S,
    Loop,
    Steps,
    Watch,
    close_tasks,
    current_watch,
    watched_tasks,
)
from areal_bus.schedule.symptoms import COUNTDOWN

log = structlog.get_logger()
NAMED_AFTER_S = 20.0  # without progress
REMEMBERED_S = 900.0  # after it was given up
_MOST_NAMED = 3
_LAST_TASKS_S = 2.0  # for the tasks that outlive the tear-down to end


class Watchdog:
    """It sees a blocked loop, and the tasks that the user's code starts, only while it is `running`."""

    def __init__(self, config: Config, while_blocked: WhileBlocked | None = None) -> None:
        self._config, self._loop = config, Loop()
        self._guard = BlockingGuard(self._loop, config.bus, while_blocked)
        self._watches: WeakValueDictionary[int, Watch] = WeakValueDictionary()
        self._given_up: deque[tuple[float, str]] = deque(maxlen=_MOST_NAMED + 1)
        self._is_running = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._is_running:  # for another of a mix's workflows, which is closed last
            yield
            return
        loop = asyncio.get_running_loop()
        loop.set_task_factory(_create_task)
        loop.set_default_executor(ThreadPool())
        async with self._guard.running():
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False
                await _end_the_last_tasks()
                loop.set_task_factory(None)

    def lift_limits(self) -> None:
        """From now on nothing is given up for taking long, as a debugger needs. Any thread may call it."""
        self._loop.has_no_limits = True

    @property
    def has_no_limits(self) -> bool:
        return self._loop.has_no_limits

    def episode(self, name: str, row: int) -> Watch:
        limit_s = self._config.rollout.episode_timeout_s
        return self._watch(f"episode {name} (row {row})", limit_s, "rollout.episode_timeout_s")

    def set_up(self) -> Watch:
        """A short limit for episodes must leave a server the time to start."""
        limits = self._config.rollout.episode_timeout_s, self._config.bus.stall_s
        setting = "rollout.episode_timeout_s" if limits[0] >= limits[1] else "bus.stall_s"
        return self._watch("the workflow's set-up", max(limits), setting)

    def tear_down(self) -> Watch:
        self._guard.is_tearing_down = True
        return self._watch("the workflow's tear-down", min(CLEAN_UP_S, self._config.bus.stall_s))

    def warnings(self) -> list[str]:
        """Those that are stuck, and then those lately given up. Any thread may ask."""
        return [*self._stuck(), *self._lately_given_up()]

    def _stuck(self) -> Iterator[str]:
        after_s, step = min(NAMED_AFTER_S, self._config.recovery.report_stall_s), self._loop.step
        running = [watch for ref in self._watches.valuerefs() if (watch := ref()) and watch.steps]
        stuck = [watch for watch in running if watch.clock.idle_s > min(after_s, watch.limit_s / 4)]
        if step and step.seconds > min(after_s, step.watch.limit_s / 4):
            stuck = [watch for watch in stuck if watch is not step.watch]
            what = f"has blocked the event loop, and so every other episode, for {step.seconds:.0f} s"
            yield _still_stuck(step.watch, what, stack_of(step))
        for watch in sorted(stuck, key=lambda watch: (watch.clock.is_queued, -watch.clock.idle_s))[
            :_MOST_NAMED
        ]:
            what = f"has made no progress for {watch.clock.idle_s:.0f} s"
            yield _still_stuck(watch, what, stacks.of_a_coroutine(watch.steps))
        if len(stuck) > _MOST_NAMED:
            yield f"more of its episodes are making no progress. They too are {COUNTDOWN} that time."

    def _lately_given_up(self) -> list[str]:
        """Their words never change, so that `train` prints each of them once."""
        recent = [text for at, text in list(self._given_up)[::-1] if time.monotonic() - at < REMEMBERED_S]
        return recent[:_MOST_NAMED] + ["its log names more that were given up."] * (len(recent) > _MOST_NAMED)

    def _watch(self, name: str, limit_s: float, setting: str | None = None) -> Watch:
        limit_name = f"{limit_s:g} s ({setting})" if setting else f"{limit_s:g} s"
        watch = Watch(name, limit_s, limit_name, self._loop, self._report)
        self._watches[id(watch)] = watch
        return watch

    def _report(self, text: str) -> None:
        log.warning(text)
        self._given_up.append((time.monotonic(), f"{text}."))


def _still_stuck(watch: Watch, what: str, stack: stacks.Stack) -> str:
    return f"{watch.name} {what}{stacks.place(stack)}. It is {COUNTDOWN} {watch.limit_name}."


def _create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    if (watch := current_watch.get()) and asyncio.iscoroutine(coroutine):
        coroutine = Steps(coroutine, watch)
    return asyncio.Task(coroutine, loop=loop, **options)


async def _end_the_last_tasks() -> None:
    """asyncio would wait for ever for a task that swallows its cancellation."""
    if tasks := list(watched_tasks()):
        for task in tasks:
            task.cancel()
        try:
            await asyncio.wait(tasks, timeout=_LAST_TASKS_S)
        finally:
            close_tasks(list(watched_tasks()))

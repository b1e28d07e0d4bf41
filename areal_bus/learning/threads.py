"""The trainer's two threads: one computes, and one writes beside it."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from areal_bus.bus.link import Link
from areal_bus.errors import EndsTheRun, RunFailed
from areal_bus.learning.watchdog import Watchdog
from areal_bus.system.threads import SerialThread

T = TypeVar("T")


def require_the_run_folder(link: Link) -> None:
    """A write would make the folder again."""
    if not link.sees_the_run_folder:
        raise EndsTheRun(f"the run folder {link.config.output} has been moved or deleted.")


class Threads:
    def __init__(self, link: Link, watchdog: Watchdog) -> None:
        self._link, self._watchdog = link, watchdog
        self._computing, self._writing = SerialThread("trainer"), SerialThread("writer")

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self._computing(_with_the_team, function, *arguments)

    async def transfer(self, function: Callable[..., T], *arguments: Any) -> T:
        """Load or write in the computing thread. The bytes that it moves count as progress."""
        return await self._computing(self._transfer, function, *arguments)

    async def write(self, function: Callable[[], T]) -> T:
        return await self._writing(self._transfer, function)

    def _transfer(self, function: Callable[..., T], *arguments: Any) -> T:
        with self._watchdog.moving_data():
            require_the_run_folder(self._link)
            try:
                return _with_the_team(function, *arguments)
            except Exception:
                require_the_run_folder(self._link)  # the better reason, if it holds
                raise


def _with_the_team(function: Callable[..., T], *arguments: Any) -> T:
    from areal_bus.learning.ranks import starting_over_if_a_rank_is_lost

    try:
        with starting_over_if_a_rank_is_lost():
            return function(*arguments)
    except SystemExit as request:  # a user's loss must not choose our status, nor end us with no reason given
        frames = traceback.extract_tb(request.__traceback__)
        *_, place = (frame for frame in frames if frame.line and frame.name != "exit")  # wandb wraps sys.exit
        raise RunFailed(f"{place.filename}:{place.lineno} called sys.exit({request.code!r:.200}).") from None

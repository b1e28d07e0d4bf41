"""A command's limits on time and calls, which are counted where its calls reach the engine."""

import asyncio
import time
from collections.abc import Callable

from areal_bus.config.rollout import RolloutConfig
from areal_bus.engines.protocol import Completion, Engine, ModelInput, Sampling


class CommandLimits:
    """Stands between one episode and the engine.

    Time in the engine is left out. Otherwise a busy generator would time out the longest answers, and the
    model would never be trained on them. The limit on calls ends an agent that does nothing but call.
    """

    def __init__(
        self, engine: Engine, config: RolloutConfig, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._engine, self._config, self._clock = engine, config, clock
        self._calls = self._running = 0
        self._earlier_s = 0.0  # the command's own time, before its latest call
        self._idle_since = clock()
        self.must_stop = asyncio.Event()  # it has called too often, or the engine has failed

    @property
    def has_called_too_often(self) -> bool:
        return self._calls > self._config.command_max_calls

    async def generate(self, prompt: ModelInput, sampling: Sampling) -> Completion:
        self._calls += 1
        if self.has_called_too_often:
            self.must_stop.set()
            await asyncio.Future[None]()  # until the episode is closed
        self._earlier_s += self._idle_s
        self._running += 1
        try:
            return await self._engine.generate(prompt, sampling)
        except Exception:
            self.must_stop.set()
            raise
        finally:
            self._running -= 1
            self._idle_since = self._clock()

    def time_left(self) -> tuple[float, str]:
        """The seconds until the nearer limit, and what to say when they are over."""
        total_s, idle_s = self._config.command_timeout_s, self._config.episode_timeout_s
        return min(
            (total_s - self._earlier_s - self._idle_s, f"ran for {total_s:g} s (rollout.command_timeout_s)"),
            (idle_s - self._idle_s, f"made no call for {idle_s:g} s (rollout.episode_timeout_s)"),
        )

    @property
    def _idle_s(self) -> float:
        return 0.0 if self._running else self._clock() - self._idle_since

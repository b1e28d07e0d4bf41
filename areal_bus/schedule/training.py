"""What the trainer is told to do next, and when its team must make way or has crashed too often."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from areal_bus import events
from areal_bus.config.schema import Config
from areal_bus.schedule.buffer import Release
from areal_bus.schedule.dispatch import Dispatcher
from areal_bus.schedule.team import Team
from areal_bus.schedule.versions import Versions
from areal_bus.store.folder import RunFolder

_MISSED_HEARTBEATS = 5  # before a silent rank gives way to one that waits


def stop_patience_s(config: Config) -> float:
    """How long a stop waits for a trainer that makes no progress."""
    return min(config.recovery.stop_timeout_s, config.bus.stall_s)


class Order(NamedTuple):
    rank: str
    reply: events.BatchReady | events.Finish
    release: Release | None = None  # a new batch, which must reach the ledger before the reply is sent


class Training:
    def __init__(
        self,
        config: Config,
        incarnation: int,
        dispatcher: Dispatcher,
        versions: Versions,
        clock: Callable[[], float],
    ) -> None:
        self.team = Team(config.train.ranks, incarnation, clock, _MISSED_HEARTBEATS * config.bus.heartbeat_s)
        self.done: events.TrainerDone | None = None
        self.request: tuple[str, events.NextBatch] | None = None  # not answered yet, with its sender
        self._config, self._dispatcher, self._versions = config, dispatcher, versions
        self._workers = dispatcher.workers
        self._current_step: int | None = None  # what a crash would be blamed on
        self._crashes: Counter[int] = Counter()
        self._clock = clock
        self._looked_at: float | None = None  # by `can_checkpoint`, so only in a stop
        self._progress: list[int] = []
        self._stalled_s = 0.0

    @property
    def can_checkpoint(self) -> bool:
        """Whether a stop should go on waiting. The time without progress counts from the first call."""
        ranks = [self._workers.by_name[name] for name in self.team.members]
        are_alive = all(self._workers.silence(rank) < self._config.bus.lease_s for rank in ranks)
        self._note_progress([rank.progress for rank in ranks])
        return are_alive and any(rank.ready for rank in ranks) and not self._is_stalled

    @property
    def _is_stalled(self) -> bool:
        return self._stalled_s > stop_patience_s(self._config)

    def _note_progress(self, progress: list[int]) -> None:
        now = self._clock()
        if self._looked_at is None or progress != self._progress:
            self._stalled_s = 0.0
        else:  # a longer gap is the controller's own pause
            self._stalled_s += min(now - self._looked_at, 2 * self._config.bus.heartbeat_s)
        self._looked_at, self._progress = now, progress

    def missing_checkpoint(self) -> str | None:
        """What to tell the user, if the run has been stopped without its last checkpoint."""
        first, last = self._versions.checkpoint + 1, self._versions.committed
        if first > last and not self._is_stalled:
            return None
        cause = "no trainer was ready to write one"
        if self.done:
            cause = "the last update was skipped"
        elif self._is_stalled:
            cause = f"the trainer made no progress for {stop_patience_s(self._config):g} s"
        steps = f"steps {first} to {last}" if first < last else f"step {last}"
        replay = f" A resume first replays {steps}." if first <= last else ""
        return f"the run stopped without a checkpoint, because {cause}.{replay}"

    @property
    def wants_a_batch(self) -> bool:
        return bool(self.request and self.request[0] in self.team.members)

    @property
    def is_idle(self) -> bool:
        """A trainer asks for its next batch while it still writes the last version."""
        has_published = bool(self.request and self.request[1].step <= self._versions.committed + 1)
        return (self.wants_a_batch and has_published) or self.done is not None

    @property
    def _a_rank_is_leaving(self) -> bool:
        return any(self._workers.by_name[name].leaving for name in self.team.members)

    def reason_to_dissolve(self) -> str | None:
        if self.done and self._a_rank_is_leaving:
            return "left"
        return "was replaced by a new trainer" if self.team.must_make_way(self._workers.heard_at) else None

    def finish_step(self, step: int) -> None:
        if self._current_step == step:  # the next may have begun already
            self._current_step = None

    def count_crash(self, how: str) -> str | None:
        """The team has ended. Returns a reason to stop the run if that has happened too often at one step."""
        step, self._current_step = self._current_step, None
        if step is None:
            return None
        self._crashes[step] += 1
        if self._crashes[step] < self._config.recovery.max_attempts:
            return None
        skipped = ",".join(map(str, [*self._config.train.skip_steps, step]))
        return (
            f"the trainer crashed {self._crashes[step]} times on step {step}, whose batch is "
            f"{RunFolder(self._config.output).rollouts(step)}. "
            f"To skip it, resume with 'train.skip_steps=[{skipped}]'. The last time, it {how}"
        )

    def next_order(self, is_stopping: bool) -> Order | None:
        """The reply to the trainer's request for a batch, if there is one yet."""
        if not self.request or not self.wants_a_batch:
            return None
        rank, request = self.request
        key, step, final = request.key, request.step, request.step > self._config.train.steps
        if final or is_stopping or self._a_rank_is_leaving:
            if self.done:  # it asks again, in case a controller comes back with more to do
                return None
            self.request = self._current_step = None
            return Order(rank, events.Finish(key=key, final=final))
        release = None
        if step > self._dispatcher.buffer.released and not (release := self._dispatcher.release()):
            return None
        leases = [slot.lease for slot in release.batch] if release else []
        overdue = [slot.lease for slot in release.overdue] if release else []
        # A replayed batch has been trained on before, so a crash is not its fault.
        replay = step <= self._versions.committed
        self.request, self._current_step = None, None if replay else step
        ready = events.BatchReady(key=key, step=step, replay=replay, leases=leases, overdue=overdue)
        return Order(rank, ready, release)

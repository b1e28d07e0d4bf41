"""`cluster.rebalance` in the controller: measuring the run, and telling the nodes which split to run.

Each node's supervisor asks once a heartbeat. When the answer changes, it ends its ranks, which checkpoint
first, and starts what the new split needs. The next team forms as any does, with the new number of ranks.
"""

import math
from collections.abc import Callable
from functools import partial

import structlog
from pydantic import TypeAdapter

from areal_bus.config.schema import Config
from areal_bus.controller.journal import Journal
from areal_bus.events import OfferDevices, Split, SplitChange, SplitStatus
from areal_bus.records import JsonObject
from areal_bus.schedule.dispatch import Dispatcher
from areal_bus.schedule.rebalancing import NOTHING, Measured, Rebalancer
from areal_bus.schedule.splits import Devices, possible_splits
from areal_bus.schedule.training import Training
from areal_bus.schedule.usage import Usage
from areal_bus.schedule.versions import Versions
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder

log = structlog.get_logger()
_CHANGES = TypeAdapter(list[SplitChange])
_LEAST_COST_HEARTBEATS = 5
_NO_OFFERS = (
    "cluster.rebalance has no effect on roles that were started by hand without --movable, "
    "or that share a GPU. The split stays as it is."
)


def first_guess_s(start_up_s: float, config: Config) -> float:
    """A change costs about as much as the trainer's start did."""
    return max(start_up_s, _LEAST_COST_HEARTBEATS * config.bus.heartbeat_s)


class Rebalancing:
    def __init__(
        self,
        config: Config,
        dispatcher: Dispatcher,
        training: Training,
        versions: Versions,
        usage: Usage,
        journal: Journal,
        clock: Callable[[], float],
    ) -> None:
        self._config, self._training, self._versions, self._usage = config, training, versions, usage
        self._buffer, self._workers, self._team = dispatcher.buffer, dispatcher.workers, training.team
        self._journal, self._clock, self._file = journal, clock, RunFolder(config.output).splits
        self._is_on = config.cluster.rebalance
        self._offers: dict[int, tuple[OfferDevices, float]] = {}  # by first device, with when each came
        self._started_at = self._ticked_at = clock()
        self._step = NOTHING
        self._rebalancer: Rebalancer | None = None  # from when the first team is ready
        self._measured_team = 0
        self._lost_s: float | None = None  # while a change is under way
        self._impossible_s = 0.0
        self._is_recording = False
        self._changes = self._read_changes() if self._is_on and self._team.incarnation else []
        if self._changes:
            self._team.resize(self._changes[-1].ranks, self._changes[-1].incarnation)
        if self._changes and self._changes[-1].start != config.train.ranks:
            self._team.resize(config.train.ranks, self._team.incarnation)
            self._change(config.train.ranks, "train.ranks, or the launch's share, was changed")

    def _read_changes(self) -> list[SplitChange]:
        try:
            return _CHANGES.validate_json(self._file.read_bytes())
        except FileNotFoundError:
            return []
        except (OSError, ValueError):
            log.warning(f"{self._file} is damaged, so the run starts from the split in its settings")
            return []

    def hear(self, offer: OfferDevices, is_running: bool) -> Split:
        self._offers[offer.first] = offer, self._clock()
        if offer.failure and offer.split == len(self._changes) and is_running:
            self.undo(offer.failure)
        return Split(
            number=len(self._changes),
            ranks=self._team.ranks,
            is_running=is_running,
            is_about_to_change=self._is_recording,
        )

    def undo(self, failure: str) -> bool:
        """Go back, if the trainer has failed before a new split's first step. Returns whether we do."""
        last = self._changes[-1] if self._changes else None
        if last and not last.after_a_failure and not last.has_trained and last.start != last.ranks:
            self._change(last.old_ranks, f"the trainer failed with {last.ranks} ranks: {failure}", True)
        return self._is_recording

    def tick(self) -> None:
        """Called once a heartbeat while the run goes on. The shares of time are sampled here."""
        if not self._is_on:
            return
        now = self._clock()
        seconds, self._ticked_at = now - self._ticked_at, now
        self._leave_an_impossible_split(seconds)
        if self._lost_s is not None and self._buffer.released == self._versions.committed:
            self._lost_s += seconds
        if self._team.incarnation != self._measured_team and self._team_is_ready:
            self._start_measuring()
        self._sample(seconds)

    @property
    def _team_is_ready(self) -> bool:
        ready = [self._workers.by_name[name].ready for name in self._team.members]
        return len(ready) == self._team.ranks and all(ready) and not self._team.is_outgoing

    def _start_measuring(self) -> None:
        config, lost_s = self._config, self._lost_s
        if not self._rebalancer:
            depth = min(config.buffer_size // config.train.batch_size, _or_any(config.staleness.max)) + 1
            known = [change.lost_s for change in self._changes if change.lost_s is not None]
            cost_s = first_guess_s(known[-1] if known else self._clock() - self._started_at, config)
            self._rebalancer = Rebalancer({}, self._team.ranks, int(depth), cost_s)
        self._rebalancer.start_over(self._team.ranks, lost_s)
        self._measured_team, self._lost_s, self._step = self._team.incarnation, None, NOTHING
        if lost_s is not None:
            log.info("the new split is at work", ranks=self._team.ranks, lost_s=round(lost_s, 1))
            self._amend(lost_s=round(lost_s, 1))

    def _sample(self, seconds: float) -> None:
        generators = [
            worker
            for worker in self._workers.of("generator")
            if worker.ready and worker.capacity and not worker.borrows
        ]
        generating = full = held_back = 0.0
        for worker in generators:
            share = seconds / len(generators)
            has_room = worker.load + self._config.answers_per_task <= worker.capacity
            generating += share * bool(worker.load)
            full += share * min(worker.load / worker.capacity, 1)
            held_back += share * (has_room and not self._buffer.has_room(worker.version or 0))
        training = seconds * (not self._training.wants_a_batch)
        self._step = Measured.total([self._step, Measured(seconds, 0, training, generating, full, held_back)])

    def note_step(self, metrics: JsonObject, is_steady: bool) -> None:
        step, self._step = self._step, NOTHING
        team, rebalancer = self._team, self._rebalancer
        if not rebalancer or team.incarnation != self._measured_team or team.is_outgoing:
            return
        if self._changes and not self._changes[-1].has_trained:
            self._amend(has_trained=True)
        if not (is_steady and self._buffer.needs_more) or self._is_recording:
            return
        # A generator whose answers all wait for a grader or a teacher would gain nothing from company.
        shares = self._usage.recent_shares()[0].get("generator", {})
        awaiting_s = step.seconds * (shares.get("awaiting_rewards", 0) + shares.get("awaiting_teacher", 0))
        generating_s = max(step.generating_s - awaiting_s, 0)
        step = step._replace(tokens=metrics["response_tokens"], generating_s=generating_s)
        offers = self._live_offers
        # Over several nodes, borrowers make up for too little of an oversized trainer's waiting.
        rebalancer.splits, rebalancer.lends = self._splits(), len(offers) == 1 and offers[0].lends
        if change := rebalancer.observe(step, self._config.train.steps - self._versions.committed):
            self._change(change.ranks, change.reason)

    @property
    def _live_offers(self) -> list[OfferDevices]:
        deadline = self._clock() - self._config.bus.lease_s
        return [offer for offer, heard_at in self._offers.values() if heard_at >= deadline]

    def _splits(self) -> dict[int, int]:
        offers, start = self._live_offers, self._config.train.ranks
        splits = possible_splits(
            map(_devices, offers), start, max((o.fewest_ranks for o in offers), default=1)
        )
        for change in self._changes:
            if change.after_a_failure:  # so neither that split nor any beyond it is tried again
                failed, side = change.old_ranks, change.old_ranks - change.ranks
                splits = {r: count for r, count in splits.items() if (r - failed) * side < 0 or r == start}
        return splits

    def _leave_an_impossible_split(self, seconds: float) -> None:
        """As when a node that had become part of the trainer is lost, or a resume has other machines."""
        start, ranks = self._config.train.ranks, self._team.ranks
        has_begun = bool(self._offers or self._workers.of("trainer"))
        is_impossible = ranks != start and has_begun and ranks not in self._splits()
        self._impossible_s = self._impossible_s + seconds if is_impossible else 0.0
        if self._impossible_s > self._config.bus.lease_s:
            self._change(start, f"the devices at hand cannot run {ranks} ranks beside a generator")

    def _change(self, ranks: int, reason: str, after_a_failure: bool = False) -> None:
        if self._is_recording:
            return
        old_ranks = self._changes[-1].ranks if self._changes else self._team.ranks
        change = SplitChange(
            step=self._versions.committed,
            old_ranks=old_ranks,
            ranks=ranks,
            old_generators=self._generators(old_ranks),
            generators=self._generators(ranks),
            reason=reason,
            start=self._config.train.ranks,
            incarnation=self._team.incarnation,
            after_a_failure=after_a_failure,
        )

        def announce() -> None:
            log.info(f"changing the split {change.describe()}")
            self._changes.append(change)
            self._team.resize(ranks, self._team.incarnation)
            self._is_recording, self._lost_s, self._impossible_s = False, 0.0, 0.0

        self._is_recording = True
        self._journal.write(partial(self._write, [*self._changes, change]), then=announce)

    def _amend(self, **fields: object) -> None:
        self._changes[-1] = self._changes[-1].model_copy(update=fields)
        if not self._is_recording:
            self._journal.write(partial(self._write, list(self._changes)))

    def _write(self, changes: list[SplitChange]) -> None:
        write_atomically(self._file, _CHANGES.dump_json(changes, indent=2).decode() + "\n")

    def _generators(self, ranks: int) -> int | None:
        offers = self._live_offers
        return sum(_devices(offer).generators(ranks) for offer in offers) if offers else None

    def status(self) -> SplitStatus | None:
        if not self._is_on:
            return None
        borrowers = [worker.name for worker in self._workers.of("generator") if worker.borrows]
        return SplitStatus(
            generators=self._generators(self._team.ranks), changes=self._changes, borrowers=borrowers
        )

    @property
    def warnings(self) -> list[str]:
        # After a restart, the ranks can be back before their supervisors ask again.
        has_waited = self._clock() - self._started_at > self._config.bus.lease_s
        if self._is_on and not self._offers and self._rebalancer and has_waited:
            return [_NO_OFFERS]
        return list(dict.fromkeys(note for offer, _ in self._offers.values() for note in offer.notes))


def _devices(offer: OfferDevices) -> Devices:
    return Devices(offer.first, offer.devices, offer.per_generator, offer.may_train)


def _or_any(limit: int | None) -> float:
    return math.inf if limit is None else limit

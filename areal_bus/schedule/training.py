"""The controller's dealings with the trainer: forming its team, giving it batches, accepting its work."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from areal_bus.bus import events
from areal_bus.bus.codec import BadEvent
from areal_bus.schedule.team import Team

if TYPE_CHECKING:
    from areal_bus.schedule.coordinator import Coordinator

log = structlog.get_logger()
_MISSED_HEARTBEATS = 5  # before a silent rank gives way to one that waits


class Training:
    def __init__(self, run: "Coordinator", incarnation: int) -> None:
        config = run.config
        self.team = Team(
            config.train.ranks, incarnation, run.clock, _MISSED_HEARTBEATS * config.bus.heartbeat_s
        )
        self.done: events.TrainerDone | None = None
        self._run = run
        self._asks: tuple[str, events.NextBatch] | None = None
        self._step_in_hand: int | None = None
        self._crashes: Counter[int] = Counter()

    @property
    def can_checkpoint(self) -> bool:
        ranks = [self._run.fleet.workers[name] for name in self.team.members]
        deadline = self._run.clock() - self._run.config.bus.lease_s
        return any(each.ready for each in ranks) and all(each.heard_at > deadline for each in ranks)

    @property
    def wants_a_batch(self) -> bool:
        return bool(self._asks and self._asks[0] in self.team.members)

    @property
    def is_idle(self) -> bool:
        """A trainer asks for its next batch while it still writes the last version."""
        has_published = bool(self._asks and self._asks[1].step <= self._run.versions.committed + 1)
        return (self.wants_a_batch and has_published) or self.done is not None

    def handle(self, sender: str, request: events.Request) -> None:
        run = self._run
        if isinstance(request, events.Muster):
            if place := self.team.muster(sender, request):
                run.reply(sender, place)
            return
        if sender not in self.team.members:
            return
        match request:
            case events.NextBatch():
                self._asks = sender, request
                return
            case events.StepDone():
                step = request.step
                if self._step_in_hand == step:  # the next may have begun already
                    self._step_in_hand = None
                run.journal.write(
                    self._promotion(run.folder.weights(step)),
                    partial(
                        run.ledger.commit_version, step, request.checksum, run.elapsed_s, request.metrics
                    ),
                    partial(run.ledger.open_evaluations, run.versions.evaluations_due(step)),
                    then=partial(run.commit, step, request.checksum),
                )
            case events.CheckpointSaved():
                run.versions.checkpoint = max(run.versions.checkpoint, request.step)
                run.journal.write(
                    self._promotion(run.folder.checkpoint(request.step)),
                    partial(run.ledger.record_checkpoint, request.step),
                )
                run.prune()
            case events.TrainerDone():
                run.journal.write(self._promotion(run.folder.final))
                if request.final or run.state == "stopping":
                    self.done = request
                else:
                    self._dismiss("has checkpointed, because a rank is leaving")
            case _:
                raise BadEvent(f"a trainer may not send {type(request).__name__}")
        run.reply(sender, events.Ack(key=request.key))

    def leave(self, name: str, how: str) -> None:
        if name in self.team.members:
            self._count_a_crash(how)
        for other in self.team.leave(name):
            self._run.remove(other, f"lost its fellow rank {name}")

    def advance(self) -> None:
        if self.done and self._a_rank_is_leaving:
            self._dismiss("left")
        self._fill_the_team()
        if self._asks and self.wants_a_batch and (order := self._order(self._asks[1])):
            self._run.reply(self._asks[0], order)
            self._asks = None
            # A replayed batch has been trained on before, so a crash is not its fault.
            self._step_in_hand = (
                order.step if isinstance(order, events.BatchReady) and not order.replay else None
            )

    @property
    def _a_rank_is_leaving(self) -> bool:
        return any(self._run.fleet.workers[name].leaving for name in self.team.members)

    def _dismiss(self, how: str) -> None:
        self._count_a_crash(how)
        for name in self.team.dissolve():
            self._run.remove(name, how)

    def _count_a_crash(self, how: str) -> None:
        run, step, self._step_in_hand = self._run, self._step_in_hand, None
        if step is None:
            return
        self._crashes[step] += 1
        if self._crashes[step] >= run.config.recovery.max_attempts:
            skipped = ",".join(map(str, [*run.config.train.skip_steps, step]))
            run.stop(
                f"the trainer crashed {self._crashes[step]} times on step {step}, whose batch is "
                f"{run.folder.rollouts(step)}. To skip it, resume with 'train.skip_steps=[{skipped}]'. "
                f"The last time, it {how}"
            )

    def _fill_the_team(self) -> None:
        run, team = self._run, self.team

        def heard_at(name: str) -> float:
            return run.fleet.workers[name].heard_at

        if team.must_make_way(heard_at):
            self._dismiss("was replaced by a new trainer")
        places = team.form(run.versions.checkpoint)
        if places:
            log.info("trainer starts", incarnation=team.incarnation, checkpoint=run.versions.checkpoint)
            run.journal.write(
                partial(run.ledger.record_incarnation, team.incarnation, team.ranks, run.versions.checkpoint),
                partial(run.folder.prune, "staging", team.incarnation),
            )
        for name, answer in (*places.items(), *team.turn_away(heard_at)):
            run.reply(name, answer)

    def _order(self, asks: events.NextBatch) -> events.Reply | None:
        run, final = self._run, asks.step > self._run.config.train.steps
        if final or run.state == "stopping" or self._a_rank_is_leaving:
            # The trainer asks again when it is done, in case a controller comes back with more to do.
            return None if self.done else events.Finish(key=asks.key, final=final)
        if asks.step <= run.buffer.released:
            return events.BatchReady(key=asks.key, step=asks.step, replay=asks.step <= run.versions.committed)
        if not (release := run.dispatcher.release()):
            return None
        run.journal.write(partial(run.ledger.release, release))
        leases, overdue = ([slot.lease for slot in slots] for slots in (release.batch, release.overdue))
        return events.BatchReady(key=asks.key, step=asks.step, replay=False, leases=leases, overdue=overdue)

    def _promotion(self, target: Path) -> Callable[[], None]:
        return partial(self._run.folder.promote, self.team.incarnation, target)

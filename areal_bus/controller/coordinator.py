"""What the controller does about each event. It has no socket, thread or clock of its own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import structlog

from areal_bus import events
from areal_bus.controller.divergence import diverged
from areal_bus.controller.eval_results import EvalResults
from areal_bus.controller.gradings import Gradings
from areal_bus.controller.moving import Moving, MovingEvent, long_answer_tokens
from areal_bus.controller.outcomes import remember
from areal_bus.controller.publishing import Publisher
from areal_bus.controller.rebalancing import Rebalancing
from areal_bus.controller.retention import Retention
from areal_bus.controller.storage import Storage
from areal_bus.events import BadEvent, Event
from areal_bus.inputs import Inputs
from areal_bus.records import Fate, Group, JsonObject, Progress, Role, State, Task, group_name
from areal_bus.schedule.buffer import Buffer, Rules, Slot
from areal_bus.schedule.data_order import DataOrder, Order, Pick
from areal_bus.schedule.dispatch import Dispatcher, Grading, Work
from areal_bus.schedule.drops import ConsecutiveDrops
from areal_bus.schedule.evaluation import EvalTask, Evaluations
from areal_bus.schedule.history import History
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.metrics import GroupFigures
from areal_bus.schedule.symptoms import Symptoms
from areal_bus.schedule.task_memory import TaskMemory
from areal_bus.schedule.training import Training
from areal_bus.schedule.usage import Usage
from areal_bus.schedule.versions import Versions
from areal_bus.schedule.weight_routing import WeightRouter
from areal_bus.schedule.workers import Worker, Workers
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import append_rows
from areal_bus.store.waiting import Place

log = structlog.get_logger()
_HEARTBEATS_TO_RETURN = 10  # for a generator to claim its leases from a controller that has restarted


class Sender(Protocol):
    def send(self, worker: str, event: Event) -> None: ...
    def broadcast(self, event: Event) -> None: ...
    def close_work_queue(self, worker: str) -> None: ...


class Coordinator:
    """Memory runs ahead of the ledger, but nothing is sent until the ledger has what it rests on."""

    def __init__(
        self,
        inputs: Inputs,
        history: History,
        storage: Storage,
        bus: Sender,
        clock: Callable[[], float],
        order: Order | None = None,
        task_memory: TaskMemory | None = None,
    ) -> None:
        self.inputs = inputs
        self.config = config = inputs.config
        self.storage, self.bus, self.clock = storage, bus, clock
        self.ledger, self.journal = storage.ledger, storage.journal
        self.folder = RunFolder(config.output)
        self.state: State = "running"
        self.error: str | None = None
        self.order: Order = order or DataOrder(len(inputs.train_set), config.seed, config.data.shuffle)
        self.task_memory = task_memory or TaskMemory()
        self.buffer = Buffer(Rules.of(config), history.released, history.next_position)
        self.workers: Workers[Work] = Workers(
            clock, config.bus.lease_s, config.bus.stall_s, bool(config.teacher.model)
        )
        self.evaluations = Evaluations(inputs.eval_sets, config.eval.samples)
        self._eval_results = EvalResults(inputs, self.evaluations, storage)
        group_size, attempts = config.answers_per_task, config.recovery.max_attempts
        lengths = Lengths(
            long_answer_tokens(config), lambda slot: self.task_memory.length(self._pick(slot).key)
        )
        self.dispatcher = Dispatcher(
            self.buffer, self.workers, self.evaluations, group_size, attempts, lengths
        )
        self._moving = Moving(config, self.dispatcher, storage.tokens, bus.send)
        self.gradings = Gradings(self.dispatcher, (config.buffer.memory_mb << 20) // 2)
        self.versions = Versions(config, self.evaluations, history)
        self.retention = Retention(storage, self.versions, history, self._versions_in_use)
        for row in self.ledger.recent_metrics:
            self.versions.checkpoints.note_step(row)
        self._storing: set[str] = set()  # the leases of groups that are on their way to the disk
        self.publisher = Publisher(storage, self.versions, bus.broadcast)
        self._drops = ConsecutiveDrops(config.buffer.max_consecutive_drops)
        self.symptoms = Symptoms(config, log.warning)
        self._started_at = clock() - history.elapsed_s
        self.training = Training(config, history.incarnation, self.dispatcher, self.versions, clock)
        self.team = self.training.team
        self._weight_router = WeightRouter(self.workers)
        self.usage = Usage()
        self.rebalancing = Rebalancing(
            config, self.dispatcher, self.training, self.versions, self.usage, self.journal, clock
        )
        self._first_version = self.versions.committed
        self.last_losses: dict[Role, str] = {}
        self.given_up = 0
        self._trainer_waits: bool | None = None  # as last broadcast
        self._ticked_at = clock()
        rejected = self.buffer.restore(history.ready, history.lost, history.running)
        return_s = min(_HEARTBEATS_TO_RETURN * config.bus.heartbeat_s, config.bus.lease_s)
        for slot in history.running.keys() - rejected:
            self.dispatcher.expect(history.running[slot], slot, return_s)
        self._all_returned_at = clock() + return_s
        self.journal.write(
            partial(self.ledger.expire, rejected),
            self.ledger.forget_open_evaluations,
            partial(self.ledger.open_evaluations, self.versions.resumed_evaluations),
        )
        storage.finish_batches()
        self.publisher.announce()

    @property
    def ended(self) -> bool:
        return self.state not in ("running", "stopping")

    @property
    def elapsed_s(self) -> float:
        return self.clock() - self._started_at

    @property
    def _is_steady(self) -> bool:
        """Whether timings are typical. They are not at the start, nor when generators run out of work."""
        if self.state != "running" or self.versions.committed == self._first_version:
            return False
        return self.workers.has_every_role and (self.buffer.needs_more or self._has_a_backlog)

    @property
    def _has_a_backlog(self) -> bool:
        return len(self.buffer.ready) * self.config.answers_per_task > self.workers.capacity("generator")

    def join(self, name: str, join: events.Join) -> events.Refused | None:
        if join.role == "teacher" and not self.config.teacher.model:
            return events.Refused(reason="this run has no teacher.model, so it takes no teacher")
        if join.incarnation and (refusal := self.team.readmit(name, join.incarnation)):
            return refusal
        announced = self.versions.announcement().version
        self.workers.join(
            Worker(name, join.role, join.host, join.pid, join.device, announced, borrows=join.borrows)
        )
        log.info("worker joined", worker=name, device=join.device)
        return None

    def remove_dead_worker(self, died: events.Died) -> None:
        for worker in list(self.workers.by_name.values()):
            if (worker.host, worker.pid) == (died.host, died.pid) and worker.name in self.workers.by_name:
                self.remove(worker.name, died.how, crashed=True)
        self._advance()

    def stop(self, error: str | None = None) -> None:
        if self.state == "running":
            log.info("stopping", error=error)
            self.state, self.error = "stopping", error  # the next event or tick acts on it

    def tick(self) -> None:
        """Called once a heartbeat."""
        bus, now = self.config.bus, self.clock()
        if (late_s := now - self._ticked_at - bus.heartbeat_s) > bus.heartbeat_s:
            self.workers.extend_deadlines(late_s)
        self._ticked_at = now
        for worker in [self.workers.by_name[name] for name in self.workers.silent()]:
            if not worker.joined:
                self.remove(worker.name, "did not come back after the controller's restart")
            elif worker.name not in self.team.members:  # a rank stays until another wants its place
                self.remove(worker.name, f"was silent for {bus.lease_s:g} s", crashed=True)
        self._take_back(self.workers.expire())
        self._moving.tick(hosts_have_returned=now > self._all_returned_at)
        self._save_activity()
        if self.state == "running":
            self.rebalancing.tick()
        self._trainer_waits = None
        self.publisher.repeat()
        self._advance()

    def handle(self, sender: str, event: Event) -> None:
        worker = self.workers.by_name.get(sender)
        worker = worker if worker and worker.joined else None
        match event:
            case events.Heartbeat() if not worker:
                self.bus.broadcast(events.Rejoin(worker=sender))
            case _ if not worker:
                return
            case events.Heartbeat():
                self.dispatcher.hosting.hear(worker, event)
                if unwanted := self.workers.hear(sender, event):
                    self.bus.send(sender, events.Revoke(leases=unwanted))
                self._weight_router.hear(worker)
                if not worker.borrows:  # its waiting says nothing about generators
                    self.usage.hear(sender, worker.role, event.seconds, self.elapsed_s, self._is_steady)
            case events.FindWeights() if worker.role == "generator":
                self._weight_router.ask(sender, event)
            case events.Notice():
                return
            case events.Goodbye():
                if event.fatal:
                    self.stop(event.error)
                    self.error = self.error or event.error  # also in a stop that has begun
                how = f"failed: {event.error}" if event.error else "left"
                self.remove(sender, how, crashed=bool(event.error))
            case events.Diverged():
                self._diverge(event.version, event.reason)
            case events.Grade() | events.ScoreTokens() if worker.role == "generator":
                if score := self.gradings.receive(sender, event):  # a repeat that crossed its score
                    self.bus.send(sender, score)
                self._assign_gradings()
                return
            case events.Score() | events.TokenScores():
                if isinstance(grading := self.dispatcher.settle(sender, event.key, Grading), Grading):
                    self._send_score(grading, event)
                self._assign_gradings()
                return
            case _ if isinstance(event, MovingEvent) and worker.role == "generator":
                self._moving.handle(sender, event)
                return
            case events.GroupDone():
                self._on_group(sender, event)
            case events.Request() if worker.role == "trainer":
                self._on_trainer(sender, event)
            case _:
                raise BadEvent(f"a {worker.role} may not send {type(event).__name__}")
        self._advance()

    def _on_group(self, sender: str, done: events.GroupDone) -> None:
        group = done.group
        if not done.discarded and not any(answer.trainable for answer in group.answers):
            raise BadEvent("its group has nothing to train on, and no reason")
        if self.ended or done.key in self._storing:
            return
        lease = self.workers.by_name[sender].leases.get(done.key)
        if lease and isinstance(lease.work, Slot):
            self._storing.add(done.key)
            self.storage.store_group(group, then=partial(self._on_group_stored, sender, done))
            return
        if work := self.dispatcher.settle(sender, done.key, EvalTask):
            self._record(work, group, done.discarded)
        self.reply(sender, events.Ack(key=done.key))  # a repeated or late result too, so that it stops

    def _on_group_stored(
        self, sender: str, done: events.GroupDone, figures: GroupFigures, place: Place
    ) -> None:
        """Its lease may have ended while it was written, and then it is dropped like any late result."""
        self._storing.remove(done.key)
        if not math.isfinite(figures.logprob_sum):
            self._diverge(figures.oldest_version, "a generator delivered logprobs that are not finite")
        if self.ended:
            return
        if isinstance(slot := self.dispatcher.settle(sender, done.key, Slot), Slot):
            if not done.discarded:
                slot = self.buffer.finish(slot, figures.oldest_version)
            self._record(slot, done.group, done.discarded, figures, place)
        self.reply(sender, events.Ack(key=done.key))
        self._advance()

    def _record(
        self,
        work: Work,
        group: Group,
        discarded: Fate | None,
        figures: GroupFigures | None = None,
        place: Place | None = None,
    ) -> None:
        match work:
            case Slot():
                self.order.forget(work.position)
                if discarded:
                    self.buffer.discard(work)
                self.journal.write(partial(self.ledger.deliver, work, discarded, figures, place))
                remember(self.storage, self.task_memory, work, figures)
                self.symptoms.note_group(group)
                if reason := self._drops.note(group, discarded):
                    self.stop(reason)
            case EvalTask():
                self._eval_results.store(work, group, discarded, then=self._on_evaluated)
            case Grading():
                self._send_score(work, work.failure(self.config.recovery.max_attempts))

    def _on_evaluated(self, result: JsonObject) -> None:
        self.versions.checkpoints.note_evaluation(result)
        self.publisher.announce()
        self._advance()

    def _send_score(self, grading: Grading, score: events.Reply) -> None:
        self.gradings.finish(grading, score)
        self.bus.send(grading.generator, score)

    def _on_trainer(self, sender: str, request: events.Request) -> None:
        incarnation = self.team.incarnation
        match request:
            case events.Muster():
                if place := self.team.register(sender, request):
                    self.reply(sender, place)
                return
            case _ if sender not in self.team.members or self.state == "failed":
                return
            case events.NextBatch():
                self.training.request = sender, request
                return
            case events.StepDone():
                self.training.finish_step(request.step)
                self.publisher.commit(request, incarnation, self.elapsed_s, then=self._on_committed)
            case events.VersionRestored():
                self.publisher.restore(request, incarnation)
            case events.CheckpointSaved():
                self.retention.add_checkpoint(request.step, request.checksum, incarnation)
            case events.TrainerDone():
                self.journal.write(partial(self.folder.promote, incarnation, self.folder.final))
                if request.final or self.state == "stopping":
                    self.training.done = request
                else:
                    self._dissolve_team("has checkpointed, because a rank is leaving")
            case _:
                raise BadEvent(f"a trainer may not send {type(request).__name__}")
        self.reply(sender, events.Ack(key=request.key))

    def _on_committed(self, metrics: JsonObject) -> None:
        self.symptoms.note_step(metrics)
        self.versions.checkpoints.note_step(metrics)
        self.rebalancing.note_step(metrics, self._is_steady)
        if self._is_steady:
            self.usage.next_step()
        self.retention.prune()
        self._advance()

    def _diverge(self, version: int, reason: str) -> None:
        """There is no last checkpoint, because the trainer's weights are not worth keeping."""
        if not self.ended:
            step = self.versions.checkpoints.before(version)
            self.state, self.error = (
                "failed",
                diverged(reason, self.config.output, step, self.config.train.lr),
            )

    def _advance(self) -> None:
        """Do all that the last event made possible."""
        if self.ended:
            return
        self._advance_training()
        if self._trainer_waits != self.training.is_idle:
            self._trainer_waits = self.training.is_idle
            self.bus.broadcast(events.TrainerWaits(waits=self._trainer_waits))
        for name, match in self._weight_router.matches(self.versions.announcement()):
            self.bus.send(name, match)
        self._moving.advance(self.training.is_idle)
        if self.state == "running":
            for worker, work in self.dispatcher.assignments():
                self._assign(worker, work)
            while self.dispatcher.admitted_early:
                slot = self.dispatcher.admitted_early.pop()
                self.journal.write(partial(self.ledger.admit_early, slot, *self._pick(slot)[:2]))
        done = self.training.done
        if done and done.final and self.evaluations.version is None and not self.error:
            self.state = "finished"
        elif self.state == "stopping" and (done or not self.training.can_checkpoint):
            self.state = "failed" if self.error else "stopped"

    def _assign_gradings(self) -> None:
        """Most events are about grading, and make nothing else possible."""
        if self.state == "running":
            for worker, work in self.dispatcher.grading_assignments():
                self._assign(worker, work)

    def _advance_training(self) -> None:
        team, checkpoint = self.team, self.versions.checkpoint
        if how := self.training.reason_to_dissolve():
            self._dissolve_team(how)
        if places := team.form(checkpoint):
            log.info("trainer starts", incarnation=team.incarnation, checkpoint=checkpoint)
            self.journal.write(
                partial(self.ledger.record_incarnation, team.incarnation, team.ranks, checkpoint)
            )
            self.storage.prune("staging", team.incarnation)
        for name, reply in (*places.items(), *team.turn_away(self.workers.heard_at)):
            self.reply(name, reply)
        if order := self.training.next_order(self.state == "stopping"):
            if order.release:
                self.storage.release(order.release, self.order.take_metrics())
            self.storage.after_batches(partial(self.bus.send, order.rank, order.reply))

    def _assign(self, worker: str, work: Work) -> None:
        match work:
            case Grading():
                self.bus.send(worker, work.request)
            case EvalTask():
                self.bus.send(worker, self._generate(work, self.config.eval.samples))
            case Slot():
                epoch, row, _ = self._pick(work)
                self.journal.write(partial(self.ledger.lease, work, epoch, row, worker))
                self.reply(worker, self._generate(work, self.config.answers_per_task))

    def _task_of(self, work: EvalTask | Slot) -> Task:
        if isinstance(work, EvalTask):
            return self.inputs.eval_sets[work.set][work.row]
        return self.inputs.train_set[self._pick(work).task]

    def _pick(self, slot: Slot) -> Pick:
        """A mix's weights are those of the step that this group would fill, if none before it is dropped."""
        ahead = len(self.buffer.running) + len(self.buffer.ready) - 1
        step = self.buffer.released + 1 + ahead // self.config.train.batch_size
        return self.order.pick(slot.position, step)

    def _generate(self, work: EvalTask | Slot, answers: int) -> events.Generate:
        train, evaluation = self.config.train, isinstance(work, EvalTask)
        epoch = work.version * train.batch_size / len(self.inputs.train_set)
        progress = Progress(step=work.version, steps=train.steps, epoch=epoch)
        group = self.dispatcher.hosting.groups[group_name(work.lease)]
        return events.Generate(
            lease=work.lease,
            task=self._task_of(work),
            answers=answers,
            evaluation=evaluation,
            progress=progress,
            away=sorted(group.away),
            continues=group.has_saved_tokens,
        )

    def reply(self, worker: str, event: Event) -> None:
        """Send once the ledger has all that came before."""
        if isinstance(event, events.Formation):
            event = event.model_copy(update={"unpublished": self.versions.unpublished})
        self.journal.write(then=partial(self.bus.send, worker, event))

    def remove(self, name: str, how: str, crashed: bool = False) -> None:
        worker = self.workers.by_name[name]
        log.info("worker gone", worker=name, how=how)
        self.last_losses[worker.role] = f"{worker.label} {how.splitlines()[0].rstrip('.')}"
        self.bus.close_work_queue(name)
        lost = self.workers.leave(name)
        self._weight_router.leave(name)
        self.usage.leave(name)
        for work in self.dispatcher.blame(lost, worker) if crashed else ():
            log.warning("giving up on work that keeps killing workers", worker=name)
            lost.remove(work)
            self.given_up += 1
            self._record(work, Group(), "killed_workers")
        self._take_back(lost)
        if name in self.team.members:
            self._count_crash(how)
        for other in self.team.leave(name):
            self.remove(other, f"lost its fellow rank {name}")

    def _dissolve_team(self, how: str) -> None:
        self._count_crash(how)
        for name in self.team.dissolve():
            self.remove(name, how)

    def _count_crash(self, how: str) -> None:
        if (reason := self.training.count_crash(how)) and not self.rebalancing.undo(
            f"a rank {how.splitlines()[0]}"
        ):
            self.stop(reason)

    def conclude(self) -> None:
        """The run has ended, so a later one need not wait for today's generators to come back."""
        self.journal.write(partial(self.ledger.expire, list(self.buffer.running.oldest_first())))
        self.storage.conclude(self.buffer.released + 1)
        self.retention.conclude(has_failed=self.state == "failed")
        for name in self.workers.by_name:
            self.usage.leave(name)
        self._save_activity()

    def _save_activity(self) -> None:
        if rows := self.usage.take_rows():
            self.journal.write(partial(append_rows, self.folder.activity, rows))

    def _take_back(self, lost: list[Work]) -> None:
        if slots := self.dispatcher.take_back(lost):
            log.info("leases expired", leases=[slot.lease for slot in slots])
            self.journal.write(partial(self.ledger.expire, slots))

    def _versions_in_use(self) -> list[int]:
        return [worker.oldest_weights for worker in self.workers.of("generator")]

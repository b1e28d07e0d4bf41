"""Stand-ins for the three kinds of worker. They keep to the protocol, and compute nothing."""

import xxhash

from areal_bus import events
from areal_bus.records import Answer, Group, pack_ids
from areal_bus.store.checkpoints import write_header
from areal_bus.store.damage import record_files
from areal_bus.store.files import remove
from areal_bus.store.rollouts import read_batch
from areal_bus.weights.manifest import write_manifest

RESEND_TICKS = 3


def trained_on(weights, batch):
    """The stand-in for a step. Weights are a digest of every batch so far, in order."""
    return xxhash.xxh64_hexdigest(weights.encode() + b"".join(group.raw_prompt_ids for group in batch))


class Worker:
    """What bus/link.py does: join, join again when asked, send heartbeats, and resend until answered."""

    role = incarnation = None
    borrows = False

    def __init__(self, run, pid):
        self.run, self.random, self.pid, self.name = run, run.random, pid, f"{self.role}-{pid}"
        self.frozen_until, self.must_join = 0, True
        self.inbox, self.unanswered, self.announced = [], {}, None

    def tick(self):
        inbox, self.inbox = self.inbox, []
        for event in inbox:
            self.receive(event)
        if self.must_join:
            join = events.Join(
                role=self.role,
                host="node",
                pid=self.pid,
                device="cpu",
                incarnation=self.incarnation,
                borrows=self.borrows,
            )
            if self.run.coordinator.join(self.name, join):
                self.run.kill(self)
            self.must_join = False
        if self.name in self.run.workers:
            self.work()
            self.send(self.heartbeat())
            for request, _, first_sent_at in self.unanswered.values():
                if (self.run.now - first_sent_at) % RESEND_TICKS == 0:
                    self.send(request)

    def receive(self, event):
        match event:
            case events.Rejoin():
                self.must_join |= event.worker == self.name
            case events.PolicyVersion():
                self.announced = max(self.announced or 0, event.version)
            case events.Reply() if event.key in self.unanswered:
                self.unanswered.pop(event.key)[1](event)

    def send(self, event):
        self.run.transmit(self.name, "controller", event)

    def request(self, request, on_reply=lambda _: None):
        self.unanswered[request.key] = request, on_reply, self.run.now


class Generator(Worker):
    role = "generator"

    def __init__(self, run, pid):
        super().__init__(run, pid)
        self.version, self.capacity = None, self.random.randint(1, 4)
        self.groups = {}  # by lease: the work, its length, and each token's version so far

    def heartbeat(self):
        return events.Heartbeat(
            ready=self.version is not None,
            version=self.version,
            capacity=self.capacity,
            leases=list(self.groups),
            progress=self.run.now,
        )

    def receive(self, event):
        if isinstance(event, events.Generate) and event.lease not in self.groups:
            self.groups[event.lease] = event, int(min(self.random.paretovariate(0.9), 25)), []
            self.run.started.append(event.lease)
        elif isinstance(event, events.Revoke):
            for lease in event.leases:
                self.groups.pop(lease, None)
            self.unanswered = {
                key: waiting for key, waiting in self.unanswered.items() if key.split("/")[0] in self.groups
            }
        else:
            super().receive(event)

    def work(self):
        if self.announced is not None and self.random.random() < 0.5:
            self.version = self.announced
        for work, length, versions in self.groups.values():
            if work.task.row in self.run.faults.rows_that_kill and not work.evaluation:
                self.run.kill(self)
                return
            if len(versions) < length:
                versions.append(self.version)
                if len(versions) == length:
                    grade = events.Grade(key=f"{work.lease}/0/0/{self.pid}", response="")
                    self.request(grade, lambda score, lease=work.lease: self.deliver(lease, score))

    def deliver(self, lease, score):
        work, length, versions = self.groups[lease]
        # An evaluation's answer is right only if the version under evaluation wrote all of it.
        is_right = not work.evaluation or set(versions) == {int(lease[1:].split(".")[0])}
        answer = Answer.of([1] * length, [0.0] * length, versions, score.reward * is_right)
        group = Group(raw_prompt_ids=pack_ids([work.task.row]), answers=[answer])
        is_dropped = not work.evaluation and self.random.random() < self.run.faults.no_signal
        done = events.GroupDone(key=lease, group=group, discarded="no_signal" if is_dropped else None)
        self.request(done, lambda _: self.groups.pop(lease))


class RewardWorker(Worker):
    role = "reward"

    def heartbeat(self):
        return events.Heartbeat(ready=True, capacity=8)

    def receive(self, event):
        if isinstance(event, events.Grade):
            self.send(events.Score(key=event.key, reward=1.0))
        else:
            super().receive(event)

    def work(self):
        pass


class TrainerRank(Worker):
    role = "trainer"

    def __init__(self, run, pid):
        super().__init__(run, pid)
        self.version = self.place = self.step_ends = None
        self.request(events.Muster(key="muster", host="127.0.0.1", port=pid), self.start)

    def heartbeat(self):
        return events.Heartbeat(ready=self.place is not None, version=self.version)

    def start(self, place):
        if isinstance(place, events.NoPlace):
            self.run.kill(self)
            return
        self.place, self.incarnation = place, place.incarnation
        self.version = self.checkpointed = place.checkpoint
        saved = self.run.folder.checkpoint(place.checkpoint) / "weights"
        if place.checkpoint and not saved.exists():  # a later team has replaced this one, and its checkpoint
            self.run.kill(self)
            return
        self.weights = saved.read_text() if place.checkpoint else ""
        if place.rank == 0:
            self.ask_for_a_batch()

    def restore_version(self, then):
        target = self.run.folder.weights(self.version)
        if target.exists():
            then(None)
        else:
            key = f"version/{self.version}"
            self.request(
                events.VersionRestored(key=key, step=self.version, checksum=self.write(target)), then
            )

    def ask_for_a_batch(self, _=None):
        if self.version == self.place.unpublished:
            self.restore_version(self.request_a_batch)
        else:
            self.request_a_batch()

    def request_a_batch(self, _=None):
        self.request(events.NextBatch(key=f"batch/{self.version + 1}", step=self.version + 1), self.obey)

    def obey(self, order):
        if isinstance(order, events.Finish):
            self.checkpoint(lambda _: self.finish(order.final))
        elif (
            order.step in self.run.faults.steps_that_kill or not self.run.folder.rollouts(order.step).exists()
        ):
            self.run.kill(self)
        else:
            self.weights = trained_on(self.weights, read_batch(self.run.folder.rollouts(order.step)))
            self.step_ends = self.run.now + self.random.randint(0, 3), order
            self.run.seen["replayed step"] += order.replay

    def work(self):
        if self.step_ends and self.step_ends[0] <= self.run.now:
            (_, order), self.step_ends = self.step_ends, None
            self.version = order.step
            if order.replay:
                self.after_a_step(None)
            else:
                checksum = self.write(self.run.folder.weights(order.step))
                done = events.StepDone(
                    key=f"step/{order.step}", step=order.step, checksum=checksum, metrics={}
                )
                self.request(done, self.after_a_step)

    def after_a_step(self, _):
        if self.version % self.run.config.train.checkpoint_every:
            self.ask_for_a_batch()
        else:
            self.checkpoint(self.ask_for_a_batch)

    def checkpoint(self, then):
        if self.version == self.checkpointed:
            then(None)
            return
        self.checkpointed = self.version
        checksum = self.write(self.run.folder.checkpoint(self.version))
        saved = events.CheckpointSaved(key=f"checkpoint/{self.version}", step=self.version, checksum=checksum)
        self.restore_version(lambda _: self.request(saved, then))

    def finish(self, final):
        if final:
            self.write(self.run.folder.final)
        self.request(events.TrainerDone(key=f"done/{self.version}", final=final), self.ask_for_a_batch)

    def write(self, target):
        staged = self.run.folder.staged(self.incarnation, target)
        remove(staged)
        staged.mkdir(parents=True)
        (staged / "weights").write_text(self.weights)
        if target.parent.name == "checkpoints":
            return write_header(staged, self.version, record_files(staged, staged.iterdir()))
        checksum = write_manifest(staged, self.version)
        self.run.published[checksum] = self.weights
        return checksum

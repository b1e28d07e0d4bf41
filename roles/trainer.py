"""The trainer: it turns each batch into the next version.

Every rank runs this loop. Rank 0 asks for one batch at a time, and all read it from the run folder, so
replaying batches after a restart is the same path as training on new ones.

A step is written out in a second thread, beside the next step, whose first update waits for it:

    training   passes 1, update | passes 2 ................ update | passes 3 ...
    writing                     | version 1, checkpoint 1 --^      | version 2 ...
"""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import structlog

from areal_bus import events
from areal_bus.bus.link import Link
from areal_bus.errors import UserError, first_cause
from areal_bus.learning.divergence import Divergence
from areal_bus.learning.lr_schedule import lr_share
from areal_bus.learning.threads import Threads
from areal_bus.learning.watchdog import Watchdog
from areal_bus.models.source import matching_model
from areal_bus.store.files import remove
from areal_bus.store.folder import RunFolder
from areal_bus.store.rollouts import read_batch
from areal_bus.store.space import DiskFull, naming_a_full_disk
from areal_bus.system.network import address_towards
from areal_bus.system.threads import for_ever, in_thread, race
from areal_bus.weights.server import WeightServer

if TYPE_CHECKING:
    from areal_bus.learning.learner import Learner, Metrics
    from areal_bus.learning.writes import Write

log = structlog.get_logger()


class Trainer:
    learner: "Learner"
    place: events.Formation
    tasks: asyncio.TaskGroup

    def __init__(self, link: Link) -> None:
        self.link = link
        self.folder = RunFolder(link.config.output)
        self.server = WeightServer(link, self.folder.weights)
        self.watchdog = Watchdog(link.config, lambda: link.leaving)
        self.threads = Threads(link, self.watchdog)
        self.writing: asyncio.Task[None] | None = None
        self.activity = ExitStack()  # times the step as "training", except while it waits for the writer
        self.write_wait_s = 0.0
        self.version = self.checkpointed = 0
        self.ready = False

    def heartbeat(self) -> events.Heartbeat:
        return events.Heartbeat(
            ready=self.ready,
            version=self.version if self.ready else None,
            progress=self.watchdog.progress,
            serves_at=self.server.address,
            leaving=self.link.leaving,
            warnings=self.watchdog.warnings(),
        )

    async def run(self) -> None:
        if not self.link.sees_the_run_folder:
            raise UserError(f"the trainer must share the run folder {self.folder.path} with the controller.")
        try:
            with naming_a_full_disk(self.folder.path):
                await race(self.server.run(), self.learn_until_divergence(), self.watchdog.run())
        except DiskFull:
            remove(self.staged(self.folder.final).parent)  # which leaves the controller room to end in order
            raise

    async def learn_until_divergence(self) -> NoReturn:
        try:
            await self.learn()
        except* Divergence as group:  # on every rank
            found = first_cause(group)
            assert isinstance(found, Divergence)
            log.error("diverged", reason=found.reason)
            await self.request(events.Diverged(key="diverged", version=found.version, reason=found.reason))
        with self.watchdog.waiting():
            await for_ever()

    async def learn(self) -> NoReturn:
        """Waits for: the next batch."""
        with self.link.meter.doing("loading"):
            await self.start()
        # Until a restarted trainer has made one new version, it does one thing at a time. If it crashes
        # again, the controller then knows whether to blame a batch.
        overlaps = self.place.incarnation == 1
        async with asyncio.TaskGroup() as self.tasks:
            while True:
                if self.version == self.place.unpublished:
                    await self.restore_version()
                asked_at = time.monotonic()
                order = await self.next_order()
                if isinstance(order, events.Finish):
                    await self.finish(order.final)
                    continue
                await self.train(order.replay, waited_s=time.monotonic() - asked_at)
                if not overlaps:
                    await self.wait_for_writes()
                    overlaps = not order.replay

    async def start(self) -> None:
        """Waits for: all of train.ranks to join. `Muster` asks for a rank, and `Formation` assigns it."""
        link = self.link
        link.require_the_controllers_code()
        wanted = link.config.model, link.welcome.model_fingerprint, link.welcome.model_commit
        with self.watchdog.waiting():  # another process may be downloading it for us
            model = await in_thread(matching_model, *wanted)
        with socket.create_server((address_towards(link.address.host), 0)) as listener:
            host, port = listener.getsockname()
            with self.watchdog.waiting():
                place = await link.request(events.Muster(key="muster", host=host, port=port))
            if isinstance(place, events.NoPlace):
                raise UserError(f"this rank is not needed: {place.reason}.")
            assert isinstance(place, events.Formation)
            self.place, link.incarnation = place, place.incarnation
            self.version = self.checkpointed = place.checkpoint
            await self.load(model, listener)
        loop = asyncio.get_running_loop()
        self.learner.writes.before_update = lambda: asyncio.run_coroutine_threadsafe(
            self.pause_for_writes(), loop
        ).result()
        self.ready = True
        link.send_heartbeat()

    async def load(self, model: Path, listener: socket.socket) -> None:
        # Imported in a thread, because it takes seconds, during which heartbeats must go on.
        await self.threads.transfer(import_module, "areal_bus.learning.start")
        from areal_bus.learning.ranks import Ranks
        from areal_bus.learning.start import start_learner

        link, place, watchdog = self.link, self.place, self.watchdog
        with watchdog.waiting():
            ranks = await self.threads.compute(Ranks.connect, place, listener, link.on_gpu)
        watchdog.pool = ranks.add_to_counts
        self.learner = await self.threads.transfer(start_learner, link, model, place, ranks, watchdog.advance)

    async def next_order(self) -> events.BatchReady | events.Finish:
        """Only rank 0 hears the controller's reply, so it passes that on to the other ranks."""
        key, step = f"batch/{self.version + 1}", self.version + 1
        reply = await self.request(events.NextBatch(key=key, step=step))
        heard = [isinstance(reply, events.Finish), getattr(reply, "final", 0), getattr(reply, "replay", 0)]
        ends, final, replay = map(bool, await self.threads.compute(self.learner.ranks.broadcast, heard))
        return (
            events.Finish(key=key, final=final)
            if ends
            else events.BatchReady(key=key, step=step, replay=replay)
        )

    async def train(self, replay: bool, waited_s: float) -> None:
        config, step, started = self.link.config.train, self.version + 1, time.monotonic()
        self.write_wait_s = 0.0
        with self.activity:
            self.activity.enter_context(self.link.meter.doing("training"))
            is_skipped = step in config.skip_steps
            path = self.folder.rollouts(step)
            batch = [] if is_skipped else await self.threads.transfer(read_batch, path)
            metrics = await self.threads.compute(self.learner.step, batch, step, lr_share(config, step))
            await self.pause_for_writes()  # a step that made no update has not waited yet
            # Weights that give a loss that is not finite are suspect, so a checkpoint waits for an update.
            is_due = step // config.checkpoint_every > self.checkpointed // config.checkpoint_every
            is_due = is_due and not self.learner.skipped.count
            self.learner.skipped.require_few()
            await self.threads.compute(self.learner.require_sound, step, is_due)
        self.version, train_s = step, time.monotonic() - started - self.write_wait_s
        if not replay:
            times = {"wait_s": waited_s, "train_s": train_s, "write_wait_s": self.write_wait_s}
            metrics |= {name: round(seconds, 3) for name, seconds in times.items()}
        version = None if replay else await self.prepare(self.learner.publish, self.folder.weights(step))
        if is_due and replay:  # each checkpoint has its weights
            await self.restore_version()
        checkpoint = await self.prepare_checkpoint() if is_due else None
        self.writing = self.tasks.create_task(self.write(step, metrics, version, checkpoint))

    async def pause_for_writes(self) -> None:
        started = time.monotonic()
        self.activity.close()
        await self.wait_for_writes()
        self.activity.enter_context(self.link.meter.doing("training"))
        self.write_wait_s += time.monotonic() - started

    async def wait_for_writes(self) -> None:
        if self.writing:
            await self.writing

    async def prepare(self, method: Callable[[Path, int], object], target: Path) -> "Write":
        with self.link.meter.doing("saving"):
            return await self.threads.compute(
                self.learner.writes.defer, method, self.staged(target), self.version
            )

    async def restore_version(self) -> None:
        """Write an earlier step's weights again, if they are gone."""
        target = self.folder.weights(self.version)
        if (await self.threads.compute(self.learner.ranks.broadcast, [target.exists()]))[0]:
            return
        await self.wait_for_writes()
        write = await self.prepare(self.learner.publish, target)
        if checksum := await self.threads.write(write):
            key = f"version/{self.version}"
            await self.request(events.VersionRestored(key=key, step=self.version, checksum=checksum))

    async def prepare_checkpoint(self) -> "Write":
        return await self.prepare(self.learner.save, self.folder.checkpoint(self.version))

    async def write(
        self, step: int, metrics: "Metrics", version: "Write | None", checkpoint: "Write | None"
    ) -> None:
        """Waits for: the ledger to have the version, or a resume could start past an unpublished one."""
        with self.link.meter.doing("saving"):
            started = time.monotonic()
            if version and (checksum := await self.threads.write(version)):
                metrics["publish_s"] = round(time.monotonic() - started, 3)
                done = events.StepDone(key=f"step/{step}", step=step, checksum=checksum, metrics=metrics)
                await self.request(done)
            log.info("trained" if version else "replayed", step=step, **metrics)
            if checkpoint:
                await self.write_checkpoint(step, checkpoint)

    async def write_checkpoint(self, step: int, checkpoint: "Write") -> None:
        checksum = await self.threads.write(checkpoint)
        await self.request(events.CheckpointSaved(key=f"checkpoint/{step}", step=step, checksum=checksum))
        self.checkpointed = step

    async def finish(self, final: bool) -> None:
        await self.wait_for_writes()
        if final and not self.place.checkpoint:
            self.learner.skipped.require_an_update()
        with self.link.meter.doing("saving"):
            if self.learner.skipped.count:
                log.warning("no checkpoint is written, because the last update was skipped")
            elif self.version > self.checkpointed:
                await self.threads.compute(self.learner.require_sound, self.version, True)
                await self.restore_version()
                await self.write_checkpoint(self.version, await self.prepare_checkpoint())
            if final:
                await self.threads.transfer(self.learner.write_final, self.staged(self.folder.final))
            await self.request(events.TrainerDone(key=f"done/{self.version}", final=final))

    async def request(self, request: events.Request) -> events.Reply | None:
        if self.place.rank:
            return None
        with self.watchdog.waiting():
            return await self.link.request(request)

    def staged(self, target: Path) -> Path:
        return self.folder.staged(self.place.incarnation, target)


async def main(link: Link) -> None:
    trainer = Trainer(link)
    await link.serve(trainer.run(), trainer.heartbeat)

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
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import structlog

from areal_bus import events
from areal_bus.bus.link import Link
from areal_bus.errors import UserError
from areal_bus.learning.lr_schedule import lr_share
from areal_bus.models.precision import precision_for_run
from areal_bus.models.source import context_tokens, matching_model
from areal_bus.store.files import remove
from areal_bus.store.folder import RunFolder
from areal_bus.store.rollouts import read_batch
from areal_bus.store.space import DiskFull, naming_a_full_disk
from areal_bus.system.network import address_towards
from areal_bus.system.threads import SerialThread, race
from areal_bus.weights.server import WeightServer

if TYPE_CHECKING:
    from areal_bus.learning.learner import Learner, Metrics
    from areal_bus.learning.writes import Write

log = structlog.get_logger()
T = TypeVar("T")


class Trainer:
    learner: "Learner"
    place: events.Formation
    tasks: asyncio.TaskGroup

    def __init__(self, link: Link) -> None:
        self.link = link
        self.folder = RunFolder(link.config.output)
        self.server = WeightServer(link, self.folder.weights)
        self.thread, self.writing_thread = SerialThread("trainer"), SerialThread("writer")
        self.writing: asyncio.Task[None] | None = None
        self.activity = ExitStack()  # times the step as "training", except while it waits for the writer
        self.write_wait_s = 0.0
        self.version = self.checkpointed = 0
        self.ready = False

    def heartbeat(self) -> events.Heartbeat:
        return events.Heartbeat(
            ready=self.ready,
            version=self.version if self.ready else None,
            serves_at=self.server.address,
            leaving=self.link.leaving,
        )

    async def run(self) -> None:
        if not self.link.sees_the_run_folder:
            raise UserError(f"the trainer must share the run folder {self.folder.path} with the controller.")
        try:
            with naming_a_full_disk(self.folder.path):
                await race(self.server.run(), self.learn())
        except DiskFull:
            remove(self.staged(self.folder.final).parent)  # which leaves the controller room to end in order
            raise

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
        model = await self.thread(matching_model, link.config.model, link.welcome.model_fingerprint)
        with socket.create_server((address_towards(link.address.host), 0)) as listener:
            host, port = listener.getsockname()
            place = await link.request(events.Muster(key="muster", host=host, port=port))
            if isinstance(place, events.NoPlace):
                raise UserError(f"this rank is not needed: {place.reason}.")
            assert isinstance(place, events.Formation)
            self.place, link.incarnation = place, place.incarnation
            self.version = self.checkpointed = place.checkpoint
            await self.compute(self.load, model, listener)
        loop = asyncio.get_running_loop()
        self.learner.writes.before_update = lambda: asyncio.run_coroutine_threadsafe(
            self.pause_for_writes(), loop
        ).result()
        self.ready = True
        link.send_heartbeat()

    def load(self, model: Path, listener: socket.socket) -> None:
        # Imported here because it takes seconds, during which heartbeats must go on.
        from areal_bus.learning.learner import Learner
        from areal_bus.learning.ranks import Ranks

        config, on_gpu = self.link.config, self.link.on_gpu
        config = config.model_copy(update={"dtype": precision_for_run(config.dtype, self.folder)})
        ranks = Ranks.connect(self.place, listener, on_gpu)
        self.learner = Learner(config, model, on_gpu, ranks)
        if on_gpu:
            self.learner.reserve_memory(context_tokens(config, model))
        if self.checkpointed:
            self.learner.restore(self.folder.checkpoint(self.checkpointed))
        elif ranks.broadcast([not self.folder.weights(0).exists()])[0]:
            self.learner.publish(self.staged(self.folder.weights(0)), 0)
            if ranks.is_leader:
                self.folder.promote(
                    self.place.incarnation, self.folder.weights(0)
                )  # it is the same after any restart
        kernels = ", ".join(self.learner.kernels) or "plain"
        log.info(
            "model loaded",
            version=self.version,
            rank=ranks.rank,
            device=self.link.device,
            dtype=self.learner.precision,
            kernels=kernels,
        )

    async def next_order(self) -> events.BatchReady | events.Finish:
        """Only rank 0 hears the controller's reply, so it passes that on to the other ranks."""
        key, step = f"batch/{self.version + 1}", self.version + 1
        reply = await self.request(events.NextBatch(key=key, step=step))
        heard = [isinstance(reply, events.Finish), getattr(reply, "final", 0), getattr(reply, "replay", 0)]
        ends, final, replay = map(bool, await self.compute(self.learner.ranks.broadcast, heard))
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
            batch = [] if is_skipped else await self.compute(read_batch, self.folder.rollouts(step))
            metrics = await self.compute(self.learner.step, batch, step, lr_share(config, step))
            await self.pause_for_writes()  # a step that made no update has not waited yet
        self.version, train_s = step, time.monotonic() - started - self.write_wait_s
        if not replay:
            times = {"wait_s": waited_s, "train_s": train_s, "write_wait_s": self.write_wait_s}
            metrics |= {name: round(seconds, 3) for name, seconds in times.items()}
        version = None if replay else await self.prepare(self.learner.publish, self.folder.weights(step))
        is_due = step % config.checkpoint_every == 0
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
            return await self.compute(self.learner.writes.defer, method, self.staged(target), self.version)

    async def restore_version(self) -> None:
        """Write an earlier step's weights again, if they are gone."""
        target = self.folder.weights(self.version)
        if (await self.compute(self.learner.ranks.broadcast, [target.exists()]))[0]:
            return
        await self.wait_for_writes()
        write = await self.prepare(self.learner.publish, target)
        if checksum := await self.writing_thread(_with_the_team, write):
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
            if version and (checksum := await self.writing_thread(_with_the_team, version)):
                metrics["publish_s"] = round(time.monotonic() - started, 3)
                done = events.StepDone(key=f"step/{step}", step=step, checksum=checksum, metrics=metrics)
                await self.request(done)
            log.info("trained" if version else "replayed", step=step, **metrics)
            if checkpoint:
                await self.write_checkpoint(step, checkpoint)

    async def write_checkpoint(self, step: int, checkpoint: "Write") -> None:
        checksum = await self.writing_thread(_with_the_team, checkpoint)
        await self.request(events.CheckpointSaved(key=f"checkpoint/{step}", step=step, checksum=checksum))
        self.checkpointed = step

    async def finish(self, final: bool) -> None:
        await self.wait_for_writes()
        with self.link.meter.doing("saving"):
            if self.version > self.checkpointed:
                await self.restore_version()
                await self.write_checkpoint(self.version, await self.prepare_checkpoint())
            if final:
                await self.compute(self.learner.write_final, self.staged(self.folder.final))
            await self.request(events.TrainerDone(key=f"done/{self.version}", final=final))

    async def request(self, request: events.Request) -> events.Reply | None:
        return await self.link.request(request) if self.place.rank == 0 else None

    def staged(self, target: Path) -> Path:
        return self.folder.staged(self.place.incarnation, target)

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self.thread(_with_the_team, function, *arguments)


def _with_the_team(function: Callable[..., T], *arguments: Any) -> T:
    from areal_bus.learning.ranks import starting_over_if_a_rank_is_lost

    with starting_over_if_a_rank_is_lost():
        return function(*arguments)


async def main(link: Link) -> None:
    trainer = Trainer(link)
    await link.serve(trainer.run(), trainer.heartbeat)

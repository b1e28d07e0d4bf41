"""The trainer: it turns each batch into the next version.

It asks for one batch at a time and reads it from the run folder, so replaying batches after a restart is
the same path as training on new ones.
"""

import time
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from areal_bus.background import Lane
from areal_bus.bus.events import (
    BatchReady,
    CheckpointSaved,
    Finish,
    Heartbeat,
    NextBatch,
    StepDone,
    TrainerDone,
)
from areal_bus.bus.link import Link
from areal_bus.errors import UserError
from areal_bus.models.source import context_tokens, matching_model
from areal_bus.store.folder import RunFolder
from areal_bus.store.rollouts import read_batch

if TYPE_CHECKING:
    from areal_bus.learning.learner import Learner

log = structlog.get_logger()


class Trainer:
    learner: "Learner"

    def __init__(self, link: Link) -> None:
        self.link = link
        self.folder = RunFolder(link.config.output)
        self.compute = Lane("trainer")
        self.version = self.checkpointed = link.welcome.checkpoint
        self.ready = False

    def pulse(self) -> Heartbeat:
        return Heartbeat(ready=self.ready, version=self.version if self.ready else None)

    async def run(self) -> None:
        """Waits for: the next batch, and for the ledger to have each version. Never for a generator."""
        if not self.folder.holds_a_run() or self.folder.info().id != self.link.run:
            raise UserError(f"the trainer must share the run folder {self.folder.path} with the controller.")
        config = self.link.config
        await self.compute(
            self.load, await self.compute(matching_model, config.model, self.link.welcome.model_fingerprint)
        )
        self.ready = True
        self.link.beat()
        while True:
            asked_at = time.monotonic()
            order = await self.link.request(NextBatch(key=f"batch/{self.version + 1}", step=self.version + 1))
            if not isinstance(order, BatchReady):
                break
            await self.train(order, waited_s=time.monotonic() - asked_at)
            if self.version % config.train.checkpoint_every == 0:
                await self.checkpoint()
        assert isinstance(order, Finish)
        await self.checkpoint()
        if order.final:
            await self.compute(self.learner.write_final, self.folder.final)
        await self.link.request(TrainerDone(key="done", final=order.final))

    def load(self, model: Path) -> None:
        from areal_bus.learning.learner import Learner  # takes seconds, during which heartbeats must go on

        self.learner = Learner(self.link.config, model, self.link.on_gpu)
        if self.link.on_gpu:
            self.learner.reserve_memory(context_tokens(self.link.config, model))
        if self.checkpointed:
            self.learner.restore(self.folder.checkpoint(self.checkpointed))
        elif not self.folder.weights(0).exists():
            self.learner.publish(self.folder.weights(0), 0)
        log.info("model loaded", version=self.version, device=self.link.device)

    async def train(self, order: BatchReady, waited_s: float) -> None:
        step, started = order.step, time.monotonic()
        batch = await self.compute(read_batch, self.folder.rollouts(step))
        metrics = await self.compute(self.learner.step, batch)
        if not order.replay:
            trained = time.monotonic()
            checksum = await self.compute(self.learner.publish, self.folder.weights(step), step)
            times = {
                "wait_s": waited_s,
                "train_s": trained - started,
                "publish_s": time.monotonic() - trained,
            }
            metrics |= {name: round(seconds, 3) for name, seconds in times.items()}
            await self.link.request(
                StepDone(key=f"step/{step}", step=step, checksum=checksum, metrics=metrics)
            )
        self.version = step
        log.info("replayed" if order.replay else "trained", step=step, **metrics)

    async def checkpoint(self) -> None:
        if self.version > self.checkpointed:
            await self.compute(self.learner.save, self.folder.checkpoint(self.version), self.version)
            await self.link.request(CheckpointSaved(key=f"checkpoint/{self.version}", step=self.version))
            self.checkpointed = self.version


async def main(link: Link) -> None:
    trainer = Trainer(link)
    await link.serve(trainer.run(), trainer.pulse)

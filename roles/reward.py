"""The reward worker: it grades answers in killable processes, while generation goes on."""

import asyncio

import structlog

from areal_bus.bus.images import BusImages
from areal_bus.bus.link import Link
from areal_bus.events import Grade, Heartbeat
from areal_bus.rewards.pool import GraderPool
from areal_bus.system.descendants import adopt_orphans
from areal_bus.system.proc import proc_is_ours

log = structlog.get_logger()
QUEUED_PER_GRADER = 4  # enough to hide the round trip to the controller
METER_EVERY_S = 0.1


class RewardWorker:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.pool = GraderPool(link.config, link.welcome.needs_sandbox, images=BusImages(link.request))
        self.leases: set[str] = set()
        self.graded = 0

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(
            ready=self.pool.ready.is_set(),
            capacity=QUEUED_PER_GRADER * self.pool.size + self.pool.concurrency,
            leases=list(self.leases),
            progress=self.graded,
        )

    async def run(self) -> None:
        """Waits for: answers to grade."""
        self.link.require_the_controllers_code()
        if proc_is_ours():
            adopt_orphans()  # so that the pool can end what a killed keeper leaves behind
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.pool.run())
            with self.link.meter.doing("loading"):
                await self.pool.ready.wait()
            self.link.meter.concurrency = self.pool.concurrency or self.pool.size
            if self.pool.concurrency:
                tasks.create_task(self.keep_the_meter_true())
            self.link.send_heartbeat()
            async for request in self.link.work():
                if isinstance(request, Grade) and request.key not in self.leases:
                    self.leases.add(request.key)
                    tasks.create_task(self.grade(request))

    async def keep_the_meter_true(self) -> None:
        while True:
            await asyncio.sleep(METER_EVERY_S)
            self.set_the_meter()

    def set_the_meter(self) -> None:
        """If a reward blocks, answers wait with few calls in flight. The worker is then fully busy."""
        most = self.pool.concurrency
        self.link.meter.read()  # the time so far counts as it was
        self.link.meter.concurrency = min(most, len(self.leases) or 1) if self.pool.is_full else most

    async def grade(self, request: Grade) -> None:
        """Waits for: a free grader. If the score is lost, the lease expires and it is graded again."""
        with self.link.meter.doing("grading"):
            score = await self.pool.grade(request)
        if score.error:
            log.warning("grading failed", answer=request.key, error=score.error.strip().splitlines()[-1])
        self.link.send(score)
        self.leases.remove(request.key)
        self.graded += 1


async def main(link: Link) -> None:
    worker = RewardWorker(link)
    await link.serve(worker.run(), worker.heartbeat)

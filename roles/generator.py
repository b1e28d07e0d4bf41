"""The generator: it turns tasks into graded groups, and swaps in new weights in mid-answer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from uuid import uuid4

import structlog

from areal_bus.bus.images import BusImages
from areal_bus.bus.link import Link
from areal_bus.engines.load import load_engine
from areal_bus.engines.protocol import Engine, NotFinite
from areal_bus.engines.swap_check import check_swap
from areal_bus.errors import first_cause
from areal_bus.events import Diverged, Generate, Heartbeat, HostLost, Move, Revoke, SampleTurn, VersionLoaded
from areal_bus.launch.gpu_sharing import let_the_trainer_allocate_first
from areal_bus.models.source import context_tokens, matching_model
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.groups import roll_out
from areal_bus.rollout.moving.answers import Answers
from areal_bus.rollout.moving.owned import OwnedGroup
from areal_bus.rollout.notices import recent_warnings
from areal_bus.rollout.services import load_chats, open_rollout
from areal_bus.rollout.stuck.heartbeats import send_heartbeats_while_blocked
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.rollout.teaching import with_teacher_logprobs
from areal_bus.schedule.hosting import capacity_on_a_borrowed_gpu
from areal_bus.system.threads import in_thread
from areal_bus.weights.fetching import WeightFetcher, open_fetcher

log = structlog.get_logger()
_HAND_OVER_S = 5.0  # how long a generator that is leaving waits for the controller


class Generator:
    engine: Engine
    answers: Answers
    services: dict[str, RolloutServices]  # by source

    def __init__(self, link: Link, fetcher: WeightFetcher) -> None:
        self.link = link
        self.fetcher = fetcher
        self.ready = self.draining = False
        self.capacity = link.config.generator.max_concurrent
        if link.borrows and link.on_gpu:
            self.capacity = capacity_on_a_borrowed_gpu(self.capacity)
        self.idle_heartbeats = 0
        self.groups: dict[str, asyncio.Task[None]] = {}
        self.watchdog = Watchdog(link.config, partial(send_heartbeats_while_blocked, link, self.heartbeat))

    def heartbeat(self) -> Heartbeat:
        if not self.ready:
            return Heartbeat(warnings=self.watchdog.warnings())
        if not self.engine.busy:  # waiting for a grader or the controller counts as progress
            self.idle_heartbeats += 1
        return Heartbeat(
            ready=True,
            version=self.engine.version,
            capacity=0 if self.draining or self.link.leaving else self.capacity,
            leases=[*self.groups, *self.answers.guests.by_lease],
            lengths=self.answers.running(),
            ended=self.answers.ended(),
            sampled_tokens=self.engine.sampled_tokens,
            answer_s=self.answers.engine.answer_s,
            progress=self.engine.sampled_tokens + self.idle_heartbeats,
            serves_at=self.fetcher.serves_at,
            holds=self.fetcher.holds,
            warnings=[*self.watchdog.warnings(), *recent_warnings()],
        )

    async def run(self) -> None:
        async with AsyncExitStack() as clean_up, asyncio.TaskGroup() as tasks:
            with self.link.meter.doing("loading"):
                model = await self.load(clean_up)
                tasks.create_task(self.report_divergence(self.engine.run))
                await check_swap(self.engine, model, context_tokens(self.link.config, model))
                await self.find_model()  # again, in case its files were overwritten while we read them
            tasks.create_task(self.fetcher.run())
            tasks.create_task(self.follow_policy())
            tasks.create_task(self.take_work())
            tasks.create_task(self.answers.saver.run())
            self.link.hand_over = self.hand_over

    async def load(self, clean_up: AsyncExitStack) -> Path:
        """Returns the folder of the model that the engine starts with."""
        config = self.link.config
        if config.dtype == "auto":
            config = config.model_copy(update={"dtype": self.link.welcome.dtype})
        model = await self.find_model()
        self.link.require_the_controllers_code()
        rollout = await clean_up.enter_async_context(open_rollout(config, self.watchdog))
        self.link.require_the_controllers_code()  # it may have been edited in between
        chats = await in_thread(load_chats, model, rollout.configs)
        context = context_tokens(config, model)
        await let_the_trainer_allocate_first(self.link)
        self.engine = await load_engine(config, model, self.link.on_gpu, lambda: self.link.trainer_waits)
        images = BusImages(self.link.request)
        self.services = rollout.services_by_source(
            self.engine, chats, context, self.link.request, self.link.meter, images
        )
        self.answers = Answers(self.link, self.engine, next(iter(chats.values())).decode, images)
        log.info("engine loaded", engine=type(self.engine).__name__, device=self.link.device)
        return model

    async def find_model(self) -> Path:
        name, welcome = self.link.config.model, self.link.welcome
        return await in_thread(matching_model, name, welcome.model_fingerprint, welcome.model_commit)

    async def follow_policy(self) -> None:
        """Adopt each new version. Waits for: a broadcast. Decoding pauses only during the swap."""
        announced = await self.link.policy()
        while True:
            if announced.version > self.engine.version:
                await self.adopt_the_latest()
            self.ready = True  # not before, or a resumed run would get answers from the initial weights
            self.link.send_heartbeat()
            announced = await self.link.policy(newer_than=self.engine.version)

    async def adopt_the_latest(self) -> None:
        if self.link.config.generator.swap == "drain":
            await self.drain()
        started = time.monotonic()
        with self.link.meter.doing("fetching"):
            policy, folder = await self.fetcher.fetch()
        fetched = time.monotonic()
        with self.link.meter.doing("swapping"):
            await self.engine.swap(folder, policy.version)
        loaded = VersionLoaded(
            version=policy.version,
            fetch_s=round(fetched - started, 3),
            swap_s=round(time.monotonic() - fetched, 3),
            pulled_bytes=self.fetcher.pulled_bytes,
        )
        self.draining = False
        self.link.send(loaded)
        log.info("swapped", **loaded.model_dump())

    async def drain(self) -> None:
        """Waits for: every running group, while the controller sends no more."""
        self.draining = True
        self.link.send_heartbeat()
        while self.groups:
            await asyncio.wait(list(self.groups.values()))

    async def take_work(self) -> None:
        """Waits for: leases, which the controller grants as far as staleness and our capacity allow."""
        async with asyncio.TaskGroup() as tasks:

            def spawn(work: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
                return tasks.create_task(self.report_divergence(work))

            async for event in self.link.work():
                match event:
                    case _ if self.link.leaving:
                        pass
                    case Generate() if event.lease not in self.groups:
                        self.groups[event.lease] = spawn(
                            partial(self.deliver, event, self.answers.own(event))
                        )
                    case SampleTurn():
                        self.answers.guests.take(event, spawn)
                    case Move() | HostLost() if event.lease in self.groups:
                        self.answers.owned[event.lease].hear(event)
                    case Revoke():
                        self.answers.release_guests(event.leases)
                        for lease in self.groups.keys() & event.leases:
                            self.groups.pop(lease).cancel()
                            del self.answers.owned[lease]

    async def deliver(self, work: Generate, owned: OwnedGroup) -> None:
        """Waits for: the group's slowest answer, and then the controller's word that it is on disk."""
        services = self.services[work.task.source]
        services = replace(services, activity="evaluating") if work.evaluation else services
        await owned.read_saved()
        done = await roll_out(services, work, owned)
        await self.link.request(await with_teacher_logprobs(self.link, work, done))
        del self.groups[work.lease], self.answers.owned[work.lease]

    async def hand_over(self) -> None:
        """Before it leaves. Waits for: the controller's word that it has every token."""
        self.link.leaving = True
        self.link.send_heartbeat()
        self.answers.release_guests(self.answers.guests.by_lease)
        for task in self.groups.values():
            task.cancel()
        try:
            await asyncio.wait_for(self.answers.saver.save(), _HAND_OVER_S)
        except TimeoutError:
            log.warning("the controller has not confirmed that it has the last tokens", after_s=_HAND_OVER_S)

    async def report_divergence(self, work: Callable[[], Awaitable[object]]) -> None:
        """Broken weights are no task's fault, and a restart would only load them again."""
        try:
            await work()
        except* NotFinite as errors:
            error = first_cause(errors)
            assert isinstance(error, NotFinite)
            key = f"diverged/{uuid4().hex}"
            await self.link.request(Diverged(key=key, version=error.version, reason=str(error)))


async def main(link: Link) -> None:
    with open_fetcher(link) as fetcher:
        generator = Generator(link, fetcher)
        await link.serve(generator.run(), generator.heartbeat)

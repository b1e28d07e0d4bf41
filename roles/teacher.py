"""The teacher: a frozen model that gives its logprobs for the student's tokens, away from the trainer."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import structlog
from numpy.typing import NDArray

from areal_bus.bus.link import Link
from areal_bus.engines.load import load_engine
from areal_bus.engines.protocol import Engine, ModelInput, NotFinite
from areal_bus.engines.teacher import engine_config, naming_the_teachers_settings, score_own_tokens
from areal_bus.errors import EndsTheRun
from areal_bus.events import Heartbeat, ScoreTokens, TokenScores
from areal_bus.launch.gpu_sharing import let_the_trainer_allocate_first
from areal_bus.models.source import matching_model
from areal_bus.models.teacher import embedding_rows, longest_path, teachers_limit
from areal_bus.records import TokenPath
from areal_bus.system.threads import in_thread

log = structlog.get_logger()
GROUPS_AT_ONCE = 4  # enough to hide the round trip to the controller


class TeacherWorker:
    engine: Engine

    def __init__(self, link: Link) -> None:
        self.link = link
        self.ready = False
        self.leases: set[str] = set()
        self.scored_paths = 0
        self.id_limit = math.inf

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(
            ready=self.ready, capacity=GROUPS_AT_ONCE, leases=list(self.leases), progress=self.scored_paths
        )

    async def run(self) -> None:
        """Waits for: groups to score."""
        async with asyncio.TaskGroup() as tasks:
            with self.link.meter.doing("loading"):
                model = await self.load()
                tasks.create_task(self.engine.run())
                if self.link.on_gpu:  # take the memory that scoring needs, before a generator here does
                    longest = longest_path(self.link.config, teachers_limit(self.link.config, model))
                    with self.ending_the_run_on_nan():
                        await self.engine.score(ModelInput([0]), [0] * (longest - 1))
                await self.find_model()  # again, in case its files were overwritten while we read them
            self.ready = True
            self.link.send_heartbeat()
            async for request in self.link.work():
                if isinstance(request, ScoreTokens) and request.key not in self.leases:
                    self.leases.add(request.key)
                    tasks.create_task(self.score(request))

    async def load(self) -> Path:
        model = await self.find_model()
        self.id_limit = embedding_rows(model) or math.inf
        shares_a_gpu = await let_the_trainer_allocate_first(self.link)
        with naming_the_teachers_settings():
            config = engine_config(self.link.config, shares_a_gpu)
            self.engine = await load_engine(config, model, self.link.on_gpu)
        log.info("engine loaded", engine=type(self.engine).__name__, device=self.link.device)
        return model

    async def find_model(self) -> Path:
        name, welcome = self.link.config.teacher.model, self.link.welcome
        assert name and welcome.teacher_fingerprint  # or the controller would have refused us
        return await in_thread(matching_model, name, welcome.teacher_fingerprint, welcome.teacher_commit)

    async def score(self, request: ScoreTokens) -> None:
        """Waits for: the engine. If the scores are lost, the lease expires and the group is scored again."""
        group = request.group
        if group.image_digests:
            raise EndsTheRun("an episode has images, and a teacher reads only text. Remove one of the two.")
        with self.link.meter.doing("scoring"):
            trees = [answer.paths(group.prompt_of(answer)) for answer in group.answers]
            logprobs = await asyncio.gather(*map(self.score_answer, trees))
        self.link.send(TokenScores(key=request.key, raw_logprobs=logprobs))
        self.leases.remove(request.key)

    async def score_answer(self, paths: list[TokenPath]) -> bytes | None:
        if max(path.ids.max() for path in paths) >= self.id_limit:
            return None
        return np.concatenate(await asyncio.gather(*map(self.score_path, paths))).tobytes()

    async def score_path(self, path: TokenPath) -> NDArray[np.float32]:
        with self.ending_the_run_on_nan():
            logprobs = await score_own_tokens(self.engine, path)
        self.scored_paths += 1  # not answers, because an agent's may have hundreds of long paths
        return logprobs

    @contextmanager
    def ending_the_run_on_nan(self) -> Iterator[None]:
        """A restart would only load the same weights. Minus infinity is a proper score."""
        try:
            yield
        except NotFinite:
            raise EndsTheRun(
                f"teacher.model {self.link.config.teacher.model} gives logprobs that are not finite. Use "
                "another copy of it, or dtype=float32."
            ) from None


async def main(link: Link) -> None:
    worker = TeacherWorker(link)
    await link.serve(worker.run(), worker.heartbeat)

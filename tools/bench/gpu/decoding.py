"""The torch engine's decoding rate, by the number of answers and the tokens that each has already."""

import asyncio
import random
import time
from pathlib import Path

import uvloop

from areal_bus import Config
from areal_bus.engines.load import load_engine
from areal_bus.engines.protocol import Engine, ModelInput, Sampling
from areal_bus.system.threads import race
from tools.bench.gpu.job import Job, Report, require
from tools.bench.gpu.model import recipe
from tools.bench.swap import seconds_to

NEW_TOKENS = 128


def rates(job: Job, report: Report) -> None:
    uvloop.run(measure(job, report, recipe(job, "generator.engine=torch")))


async def measure(job: Job, report: Report, config: Config) -> None:
    engine, rng = await load_engine(config, Path(config.model), job.on_gpu), random.Random(0)
    vocabulary = range(job.shape.model["vocab_size"])

    async def measure_cases() -> None:
        for answers, context in job.shape.decoding:
            prompts = [rng.choices(vocabulary, k=context) for _ in range(answers)]
            report.add(f"{answers} at once, after {context} tokens", await decode(engine, prompts))

    await race(engine.run(), measure_cases())


async def decode(engine: Engine, prompts: list[list[int]]) -> dict[str, float]:
    before = engine.sampled_tokens
    answers = asyncio.gather(
        *(
            engine.generate(ModelInput(prompt), Sampling(NEW_TOKENS, seed=seed))
            for seed, prompt in enumerate(prompts)
        )
    )
    first_token_s = await seconds_to(engine, before + len(prompts))
    began, sampled = time.monotonic(), engine.sampled_tokens
    done = await answers
    rate = (engine.sampled_tokens - sampled) / (time.monotonic() - began)
    require(rate and all(len(answer.ids) == NEW_TOKENS for answer in done), "an answer ended early")
    return {"tokens_per_s": round(rate, 1), "first_token_s": round(first_token_s, 3)}

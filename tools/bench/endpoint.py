"""Tokens a second of the same episodes through the endpoint and as a native workflow.

usage: python -m tools.bench.endpoint [--episodes 256] [--turn-tokens 16] [--rounds 1] [--no-model]

The client is a real AsyncOpenAI in the generator's own process, so its work counts against the endpoint.
It runs with its default transport, and with the aiohttp transport that its README advises for concurrency.
With --no-model the engine replies at once, which leaves what each call costs outside the engine.
"""

import argparse
import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import openai
import torch
import uvloop

from areal_bus import Config, load_config
from areal_bus.data.dataset import DataSet
from areal_bus.engines.load import load_engine
from areal_bus.engines.protocol import Completion, ModelInput, Sampling
from areal_bus.events import Generate
from areal_bus.models.source import context_tokens, find_model
from areal_bus.records import NOT_SAMPLED
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.endpoint.server import open_endpoint
from areal_bus.rollout.episode import Episode, RolloutServices
from areal_bus.rollout.groups import roll_out
from tools.bench.figures import STANDARD_MODEL, ratios, spread

TURNS, GROUP_SIZE, FEEDBACK = 8, 8, "Go on."


class Played(NamedTuple):
    tokens: int
    branches: int
    seconds: float
    cpu_seconds: float


class InstantEngine:
    def __init__(self, ids: list[int]) -> None:
        self._ids = ids

    async def generate(self, prompt: ModelInput, sampling: Sampling) -> Completion:
        return Completion(self._ids, [-1.0] * len(self._ids), [0] * len(self._ids))

    async def swap(self, weights: Path, version: int) -> None:
        pass


async def native(episode: Episode) -> float:
    await episode.generate()
    for _ in range(TURNS - 1):
        await episode.tell(FEEDBACK)
        await episode.generate()
    return 0.0


async def through_the_endpoint(shared: openai.AsyncOpenAI, episode: Episode) -> float:
    client = shared.with_options(api_key=episode.api_key)
    messages: list[Any] = episode.messages
    for _ in range(TURNS):
        reply = (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": FEEDBACK}]
    return 0.0


async def no_grader(request: object) -> NoReturn:
    raise AssertionError("these workflows grade nothing")


async def play(services: RolloutServices, tasks: DataSet, episodes: int) -> Played:
    work = [
        Generate(lease=f"g{row}", task=tasks[row], answers=GROUP_SIZE, evaluation=False)
        for row in range(max(episodes // GROUP_SIZE, 1))
    ]
    began, cpu_before = time.monotonic(), time.process_time()
    groups = await asyncio.gather(*(roll_out(services, one) for one in work))
    seconds = time.monotonic() - began, time.process_time() - cpu_before
    answers = [answer for done in groups for answer in done.group.answers]
    assert len(answers) == len(work) * GROUP_SIZE
    if failed := [answer.error for answer in answers if answer.error]:
        raise RuntimeError(failed[0])
    tokens = sum(int(version != NOT_SAMPLED) for answer in answers for version in answer.versions)
    return Played(tokens, sum(len(answer.branches) for answer in answers), *seconds)


@asynccontextmanager
async def open_engine(config: Config, model: Path, instant_ids: list[int] | None) -> AsyncIterator[Any]:
    if instant_ids:
        yield InstantEngine(instant_ids)
        return
    engine = await load_engine(config, model, torch.cuda.is_available())
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run())
        yield engine
        running.cancel()


async def measure(episodes: int, turn_tokens: int, rounds: int, no_model: bool) -> dict[str, list[Played]]:
    settings = {
        "model": STANDARD_MODEL,
        "generator.engine": "torch",
        "generator.max_concurrent": episodes,
        "rollout.workflow": "tools.bench.endpoint:native",
        "rollout.max_turn_tokens": turn_tokens,
        "rollout.max_new_tokens": TURNS * (turn_tokens + 32),
    }
    config = load_config("quickstart", [f"{key}={value}" for key, value in settings.items()])
    model, tasks = find_model(config.model), DataSet(config.data.train, config)
    chat = Chat(model, config.data)
    instant_ids = (await chat.passage(" word" * turn_tokens)).ids if no_model else None
    new_client = partial(openai.AsyncOpenAI, api_key="each episode has its own")
    async with (
        open_engine(config, model, instant_ids) as engine,
        open_endpoint() as endpoint,
        new_client(base_url=endpoint.base_url) as client,
        new_client(base_url=endpoint.base_url, http_client=openai.DefaultAioHttpClient()) as on_aiohttp,
    ):
        context = context_tokens(config, model)
        services = RolloutServices(config, engine, chat, native, context, no_grader, endpoint=endpoint)
        arms = {
            "native": services,
            "default transport": replace(services, workflow=partial(through_the_endpoint, client)),
            "aiohttp transport": replace(services, workflow=partial(through_the_endpoint, on_aiohttp)),
        }
        for arm in arms.values():
            await play(arm, tasks, GROUP_SIZE)  # to warm up
        found: dict[str, list[Played]] = {name: [] for name in arms}
        for number in range(rounds):
            for name in sorted(arms, reverse=number % 2 == 1):
                await engine.swap(model, 0)  # which drops the other arm's cached turns
                found[name].append(played := await play(arms[name], tasks, episodes))
                print(f"{name}: {played}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--turn-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--no-model", action="store_true")
    options = parser.parse_args()
    found = uvloop.run(measure(**vars(options)))
    speeds = {name: [one.tokens / one.seconds for one in rounds] for name, rounds in found.items()}
    for name, rounds in found.items():
        call_ms = [1000 * one.seconds / (options.episodes * TURNS) for one in rounds]
        print(f"{name}: {spread(speeds[name], 0)} tokens a second, {spread(call_ms)} ms a call")
    native_speeds = speeds.pop("native")
    for name, own in speeds.items():
        print(f"{name} / native: {ratios(own, native_speeds)}")


if __name__ == "__main__":
    main()

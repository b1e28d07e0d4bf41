"""What the engines prefill in episodes of 8 turns, and how much faster the reuse of caches makes them.

usage: python -m tools.bench.turns [--engines torch vllm] [--episodes 8] [--rounds 1] [key=value ...]

The settings change the quickstart's. Episodes share a system prompt, and a tool's result follows each turn.
Without the reuse, the torch engine still copies that prompt from an answer that is running.
"""

import argparse
import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
import uvloop

from areal_bus import Config, load_config
from areal_bus.engines.load import load_engine
from areal_bus.engines.protocol import Engine, ModelInput, Sampling
from areal_bus.models.source import find_model
from tools.bench.figures import ratios, spread

TURNS, SYSTEM, TASK, REPLY, RESULT = 8, 160, 32, 24, 48
NO_REUSE = {"torch": "generator.prefix_cache_gb=0", "vllm": "generator.vllm={enable_prefix_caching: false}"}


def count_computed(engine: Any, counts: Counter[str]) -> AbstractContextManager[object]:
    """Adds the tokens that go through the model: seen in the torch engine, and as vLLM reports them."""
    if not hasattr(engine, "_llm"):
        embeddings = engine._model.pretrained.get_input_embeddings()
        hook: AbstractContextManager[object] = embeddings.register_forward_pre_hook(
            lambda _, inputs: counts.update(computed=inputs[0].numel())
        )
        return hook
    generate = engine._llm.generate

    async def counted(*arguments: Any, **options: Any) -> AsyncIterator[Any]:
        async for result in generate(*arguments, **options):
            if result.finished:
                read = len(result.prompt_token_ids) + len(result.outputs[0].token_ids) - 1
                counts["computed"] += read - result.num_cached_tokens
            yield result

    return mock.patch.object(engine._llm, "generate", counted)


async def play(engine: Engine, number: int, counts: Counter[str]) -> None:
    rng = random.Random(number)
    ids = [*range(1000, 1000 + SYSTEM), 2000 + number, *rng.choices(range(1000, 9000), k=TASK - 1)]
    counts["new"] += TASK + (0 if number else SYSTEM)
    for turn in range(TURNS):
        if turn:
            ids += rng.choices(range(1000, 9000), k=RESULT)
            counts["new"] += RESULT + 1  # the last token of a reply has not been through the model yet
        counts["sent"] += len(ids)
        reply = await engine.generate(ModelInput(ids), Sampling(REPLY, seed=number * TURNS + turn))
        ids += reply.ids
        counts.update(sampled=len(reply.ids), decoded=len(reply.ids) - 1)


async def measure(config: Config, episodes: int, rounds: int) -> tuple[Counter[str], list[float]]:
    """The last round's counts of tokens, and each round's sampled tokens a second."""
    model, counts, speeds = find_model(config.model), Counter[str](), []
    engine = await load_engine(config, model, torch.cuda.is_available())
    running = asyncio.create_task(engine.run())
    await engine.generate(ModelInput(range(100, 200)), Sampling(4))
    for number in range(rounds):
        await engine.swap(model, number + 1)  # which empties the caches
        counts.clear()
        began = time.monotonic()
        with count_computed(engine, counts):
            await asyncio.gather(*(play(engine, episode, counts) for episode in range(episodes)))
        speeds.append(counts["sampled"] / (time.monotonic() - began))
    running.cancel()
    await asyncio.wait([running])
    return counts, speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=NO_REUSE, default=list(NO_REUSE))
    parser.add_argument("--episodes", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    lengths = (
        f"rollout.max_prompt_tokens={SYSTEM + TASK}",
        f"rollout.max_new_tokens={TURNS * (REPLY + RESULT)}",
    )
    for engine in options.engines:
        speeds = []
        for name, changes in (("with reuse", []), ("without", [NO_REUSE[engine]])):
            settings = [*lengths, f"generator.engine={engine}", *options.settings, *changes]
            counts, found = uvloop.run(
                measure(load_config("quickstart", settings), options.episodes, options.rounds)
            )
            speeds.append(found)
            print(
                f"{engine}, {name}: of {counts['sent']} prompt tokens {counts['new']} were new, and "
                f"{counts['computed'] - counts['decoded']} were prefilled; "
                f"{spread(found, 0)} sampled tokens a second",
                flush=True,
            )
        print(f"{engine}: the reuse makes it {ratios(*speeds)} times as fast", flush=True)


if __name__ == "__main__":
    main()

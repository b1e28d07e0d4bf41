"""Training and decoding a model with linear attention: packed and batched, against one sequence at a time.

usage: python -m tools.bench.linear_attention [ROUNDS [DTYPE]]

The model is four random layers about as wide as Qwen3.5-0.8B's: three gated delta nets and one of attention.
Each figure is CPU time on one thread, which other work on the machine changes less than it does the clock.
"""

import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar
from unittest import mock

import torch

from areal_bus import Config
from areal_bus.engines.protocol import Sampling
from areal_bus.engines.sampling import Generation
from areal_bus.engines.torch_engine import TorchEngine
from areal_bus.learning.learner import Learner
from areal_bus.models import packable
from areal_bus.records import Answer, Group, pack_ids
from areal_bus.system.devices import keep_freed_memory
from areal_bus.system.threads import SerialThread
from tests.support.models import make_model
from tools.bench.figures import ratios, spread

SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
}
IDS = range(3, 40)
T = TypeVar("T")


def train(learner: Learner, answers: int, prompt: int, length: int) -> None:
    rng = random.Random(0)
    group = [
        Answer.of(rng.choices(IDS, k=length), [-4.0] * length, [0] * length, number)
        for number in range(answers)
    ]
    learner.step([Group(raw_prompt_ids=pack_ids(rng.choices(IDS, k=prompt)), answers=group)])


def decode(engine: TorchEngine, answers: int, prompts: int, turns: int, length: int) -> None:
    """Prompts have 128 tokens, and each turn is followed by a tool's result of 16."""
    rng = random.Random(0)
    histories = [rng.choices(IDS, k=128) for _ in range(prompts)] * (answers // prompts)
    engine._decoder.forget()
    for _ in range(turns):
        calls = [Generation(tuple(ids), Sampling(length, seed=seed)) for seed, ids in enumerate(histories)]
        engine._step(calls)
        while not all(call.finished for call in calls):
            engine._step([])
        histories = [call.ids + rng.choices(IDS, k=16) for call in calls]


TRAINING = {
    "training 8 answers of 64 tokens to a prompt of 128": partial(train, answers=8, prompt=128, length=64),
    "training 2 answers of 1,024 tokens": partial(train, answers=2, prompt=16, length=1024),
}
DECODING = {
    "decoding 2 groups of 8 answers of 16 tokens": partial(decode, answers=16, prompts=2, turns=1, length=16),
    "decoding 4 episodes of 4 turns of 12 tokens": partial(decode, answers=4, prompts=4, turns=4, length=12),
    "decoding 1 episode of 4 turns of 12 tokens": partial(decode, answers=1, prompts=1, turns=4, length=12),
}


def both_ways(build: Callable[[], T]) -> tuple[T, T]:
    """The second is as for a model whose layers are not recognised."""
    packed = build()
    with mock.patch.object(packable, "LAYER_TYPE", "unknown"):
        return packed, build()


def compare(work: dict[str, partial[None]], ways: tuple[T, T], rounds: int) -> None:
    for name, run in work.items():
        packed, alone = seconds = list[float](), list[float]()
        for _ in range(rounds):
            for way, times in zip(ways, seconds, strict=True):
                start = time.process_time()
                run(way)
                times.append(time.process_time() - start)
        print(f"{name}: {spread(packed)} s against {spread(alone)} s, {ratios(alone, packed)} times")


def main(rounds: str = "3", dtype: str = "float32") -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder), "qwen3_5_text", **SHAPE)
        settings = {"data": {"train": "unused"}, "train": {"lr": 0, "micro_batch_tokens": 2100}}
        config = Config.model_validate({"model": folder, "output": "unused", "dtype": dtype, **settings})
        compare(TRAINING, both_ways(lambda: Learner(config, model, on_gpu=False)), int(rounds))
        engine = partial(TorchEngine, config, model, False, 1024, SerialThread("engine"))
        compare(DECODING, both_ways(engine), int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])

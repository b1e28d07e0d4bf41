"""A training step on episodes of 8 turns as trees, against the same step on each of their calls alone.

usage: python -m tools.bench.trees [ROUNDS [key=value ...]]      The settings are a run's, such as model=PATH.
"""

import random
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from areal_bus import load_config
from areal_bus.engines.protocol import Completion
from areal_bus.learning.learner import Learner
from areal_bus.models.source import find_model
from areal_bus.records import Answer, Group
from areal_bus.rollout.tree import EpisodeTree
from areal_bus.system.devices import keep_freed_memory
from tests.support.bf16 import gradient_of, relative_error
from tools.bench.figures import STANDARD_MODEL, ratios, spread

TURNS, REWARDS = 8, (1.0, -1.0)  # one group, with an episode for each reward
# In tokens: a system prompt with a few tools and a task, a tool call, and a tool's result.
PROMPT, REPLY, RESULT = 500, 40, 100
REASONING = {"growing history": 0, "reasoning dropped": 120}  # before each reply, and in no later call
SETTINGS = [
    f"model={STANDARD_MODEL}",
    "dtype=float32",  # so that rounding hides no difference between the gradients
    "train={lr: 0, max_grad_norm: 1.0e+9, micro_batch_tokens: 4096}",
    # The made-up logprobs are so low that the cap makes every behaviour weight 1.
    f"algorithm={{average: token, weight_cap: 1, advantage: '{__file__}:as_given'}}",
]
Call = tuple[list[int], list[int]]  # the context and the reply


def as_given(rewards: list[list[float]]) -> list[list[float]]:
    """The advantages, so that a call alone has that of its episode."""
    return rewards


def episodes(vocabulary: Sequence[int], reasoning: int) -> Iterator[list[Call]]:
    rng = random.Random(0)
    prompt = rng.choices(vocabulary, k=PROMPT)
    for _ in REWARDS:
        history, calls = prompt, []
        for _ in range(TURNS):
            thought, reply, result = (rng.choices(vocabulary, k=size) for size in (reasoning, REPLY, RESULT))
            calls.append((history, thought + reply))
            history = history + reply + result
        yield calls


def answer_of(calls: Sequence[Call], reward: float) -> Answer:
    tree = EpisodeTree()
    for context, ids in calls:
        tree.add(context, Completion(ids, [-50.0] * len(ids), [0] * len(ids)), len(context))
    return tree.answer(reward, truncated=False, error=None)


def compare(learner: Learner, name: str, rounds: int) -> None:
    graded = list(
        zip(episodes(learner.policy.model.ordinary_ids(1000), REASONING[name]), REWARDS, strict=True)
    )
    batches = {
        "calls alone": [
            Group(answers=[answer_of([call], reward)]) for calls, reward in graded for call in calls
        ],
        "trees": [Group(answers=[answer_of(calls, reward) for calls, reward in graded])],
    }
    seconds, gradients = defaultdict(list), {}
    for _ in range(rounds):
        for side, batch in batches.items():
            began = time.monotonic()
            learner.step(batch)
            seconds[side].append(time.monotonic() - began)
            gradients[side] = gradient_of(learner.policy)
    print(f"{name}, with {REASONING[name]} tokens of reasoning a turn:")
    for side, batch in batches.items():
        tokens = sum(len(micro_batch.pack.ids_T) for micro_batch in learner.plan(learner.advantages(batch)))
        print(f"  {side}: {tokens} tokens computed, {spread(seconds[side], 1)} s")
    difference = relative_error(gradients["trees"], gradients["calls alone"])
    print(f"  trees are {ratios(seconds['calls alone'], seconds['trees'])} times as fast")
    print(f"  the gradients differ by {difference:.1e} of their norm", flush=True)


def main(rounds: int, overrides: Sequence[str]) -> None:
    config = load_config("quickstart", [*SETTINGS, *overrides])
    if not (on_gpu := torch.cuda.is_available()):
        keep_freed_memory()  # as a run's trainer does
    learner = Learner(config, find_model(config.model), on_gpu)
    learner.step([Group(answers=[answer_of([([5] * 64, [6] * 64)], 1.0)])])  # the first step is slower
    print(
        f"{len(REWARDS)} episodes of {TURNS} turns. Tokens: prompt {PROMPT}, reply {REPLY}, result {RESULT}."
    )
    for name in REASONING:
        compare(learner, name, rounds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1, sys.argv[2:])

"""Each of the paper's ideas, on and off, with long-tailed answer lengths.

usage: python -m tools.bench.ideas [MODEL]      The default is a random model of 4M parameters.
"""

import random
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from areal_bus.learning.advantages import TrainingAnswer
from areal_bus.learning.learner import Learner, Plan
from areal_bus.learning.tokens import Tokens
from areal_bus.records import Answer, Group, pack_ids
from tests.support.batches import learner_config
from tests.support.models import make_model
from tests.support.processes import until
from tests.support.runs import Run, scratch_run
from tools.bench import long_tail
from tools.bench.figures import ratios, spread

ROUNDS, STEPS, PROMPT, BUDGET = 3, 10, 16, 1024
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "vocab_size": 2048,
}
ARMS = {
    "η = 0": ["staleness.max=0"],
    "η = 1": ["staleness.max=1"],
    "η = 4": ["staleness.max=4"],
    "η = 4, drain": ["staleness.max=4", "generator.swap=drain"],
    "η = 4, keep_cache": ["staleness.max=4", "generator.swap=keep_cache"],
}


def run_rate(run: Run, overrides: Sequence[str]) -> float:
    controller = run.controller(
        f"train={{steps: {STEPS}, batch_size: 4, lr: 0, micro_batch_tokens: {BUDGET}}}",
        f"rollout={{max_new_tokens: {long_tail.LONGEST}, workflow: '{long_tail.__file__}:random_length'}}",
        "generator.max_concurrent=48",
        "keep.weights=2",
        *overrides,
    )
    trainer = run.worker("trainer")
    trainer.wait_for_log("model loaded")
    generator = run.worker("generator")
    generator.wait_for_log("engine loaded")
    roles, began = [controller, trainer, generator], time.monotonic()
    until(lambda: len(run.metrics()) == STEPS or not all(role.running for role in roles), 3600)
    seconds = time.monotonic() - began
    assert len(run.metrics()) == STEPS, "\n".join(role.err for role in roles if not role.running)
    for role in roles:  # rather than wait for a last checkpoint, which is 18 GB for a 1.5B model
        role.kill()
    print(
        f"{run.home.name}: {sum(row['interrupted'] for row in run.metrics())} answers interrupted", flush=True
    )
    return float(sum(row["response_tokens"] for row in run.metrics()) / seconds)


class FixedMicroBatches(Learner):
    """Unpadded too, with as many answers in each as the budget holds at the longest length."""

    def plan(self, answers: Sequence[TrainingAnswer], step: int = 1) -> Plan:
        size = BUDGET // (PROMPT + long_tail.LONGEST)
        parts = [answers[start : start + size] for start in range(0, len(answers), size)]
        return [Tokens([[answer] for answer in part], self._device) for part in parts]


def step_rate(learner: Learner) -> float:
    """Groups of one, so that sharing prompts takes no credit here."""
    rng = random.Random(0)
    lengths = [long_tail.draw_length(rng) for _ in range(64)]
    answers = [Answer.of([5] * size, [-7.0] * size, [0] * size, rng.random()) for size in lengths]
    began = time.monotonic()
    learner.step([Group(raw_prompt_ids=pack_ids([4] * PROMPT), answers=[answer]) for answer in answers])
    return sum(lengths) / (time.monotonic() - began)


def packing_rates(model: Path, on_gpu: bool) -> dict[str, list[float]]:
    config = learner_config(model, algorithm={"advantage": "batch"}, lr=0, micro_batch_tokens=BUDGET)
    learners = {"packed": Learner(config, model, on_gpu), "fixed": FixedMicroBatches(config, model, on_gpu)}
    rates = defaultdict(list)
    for _ in range(ROUNDS):
        for name, learner in learners.items():
            rates[name].append(step_rate(learner))
    return rates


def main(model: Path | None) -> None:
    rates, on_gpu = defaultdict(list), torch.cuda.is_available()
    with scratch_run(on_gpu) as template:
        model = model or make_model(template.home / "model", initializer_range=0.02, **SHAPE)
        for number in range(ROUNDS):
            for name, overrides in ARMS.items():
                rates[name].append(
                    run_rate(Run(template.command, template.home / f"{name} {number}", model), overrides)
                )
        rates.update(packing_rates(model, on_gpu))
    for name, found in rates.items():
        print(f"{name}: {spread(found, 0)} tokens/s")
    for above, below in (
        ("η = 1", "η = 0"),
        ("η = 4", "η = 0"),
        ("η = 4", "η = 4, drain"),
        ("η = 4, keep_cache", "η = 4"),
        ("packed", "fixed"),
    ):
        print(f"{above} over {below}: {ratios(rates[above], rates[below])}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)

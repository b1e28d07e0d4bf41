"""How closely the trainer reproduces logprobs that top-p sampled, and what top-p costs a training step.

usage: python -m tools.bench.top_p [key=value ...]      The settings are a run's, such as dtype=bfloat16.
"""

import asyncio
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer

from areal_bus import Config, load_config
from areal_bus.engines.load import load_engine
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.learning.learner import Learner
from areal_bus.learning.tokens import Tokens
from areal_bus.models.source import find_model
from areal_bus.records import Answer, Group
from areal_bus.rollout.tree import EpisodeTree
from areal_bus.system.devices import keep_freed_memory
from tools.bench.figures import ratios

TOP_PS, ROUNDS = (1.0, 0.95, 0.7), 2
QUESTIONS = ("Write a story about a lighthouse.", "Ann has 17 pens and buys 26. How many has she? Explain.")
SETTINGS = ["dtype=float32", "rollout.top_p=0.9", "train.lr=0"]


async def sample(config: Config, model: Path, on_gpu: bool) -> dict[float, list[Group]]:
    tokenizer, engine = AutoTokenizer.from_pretrained(model), await load_engine(config, model, on_gpu)

    async def group(question: str, top_p: float) -> Group:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        rollout, answers = config.rollout, list[Answer]()
        samplings = (
            Sampling(
                rollout.max_new_tokens, rollout.temperature, seed=seed, top_p=top_p, counts_nucleus=top_p < 1
            )
            for seed in range(rollout.group_size)
        )
        for completion in await asyncio.gather(
            *(engine.generate(ModelInput(prompt), one) for one in samplings)
        ):
            tree = EpisodeTree()
            tree.add(prompt, completion, len(prompt))
            answers.append(tree.answer(float(len(answers)), False, None))
        return Group(answers=answers)

    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run())
        batches = {p: await asyncio.gather(*(group(question, p) for question in QUESTIONS)) for p in TOP_PS}
        running.cancel()
    return batches


@torch.no_grad()
def gaps(learner: Learner, tokens: Tokens, top_p: float, temperature: float) -> Tensor:
    """Two rows: the trainer's, and that of a trainer which would apply top-p to its own logits."""
    model, ours_N = learner.policy.model, learner.forward(tokens).logprobs_N
    with torch.autocast(model.device.type, torch.bfloat16, enabled=learner.precision == "bfloat16"):
        logits_NV = model.logits(model.hidden_as_sampled(tokens.pack)[tokens.predictors_N])
    probabilities_NV = (logits_NV / temperature).softmax(-1)
    ordered_NV = probabilities_NV.sort(descending=True).values
    sampled_N = probabilities_NV.gather(1, tokens.ids_N[:, None])[:, 0]
    kept_NV = ordered_NV * ((ordered_NV.cumsum(-1) - ordered_NV < top_p) | (top_p == 1))
    is_outside_N = sampled_N < kept_NV.masked_fill(kept_NV == 0, 1).amin(-1)
    again_N = (sampled_N / (kept_NV.sum(-1) + sampled_N * is_outside_N)).log()  # it keeps the sampled token
    return (torch.stack([ours_N, again_N]) - tokens.behaviour_N).abs()


def main(overrides: Sequence[str]) -> None:
    config = load_config("quickstart", [*SETTINGS, *overrides])
    model = find_model(config.model)
    if not (on_gpu := torch.cuda.is_available()):
        keep_freed_memory()  # as a run's trainer does
    batches = asyncio.run(sample(config, model, on_gpu))
    learner = Learner(config, model, on_gpu)
    for top_p, batch in batches.items():
        plan = learner.plan(learner.advantages(batch))
        ours, again = torch.cat(
            [gaps(learner, tokens, top_p, config.rollout.temperature) for tokens in plan], 1
        )
        print(f"top-p {top_p}, {len(ours)} tokens. The gap in logprobs, as the mean and the largest:")
        print(f"  from the engine's sizes: {ours.mean():.1e}, {ours.max():.1e}")
        print(f"  applying top-p again: {again.mean():.1e}, {again.max():.1e}", flush=True)
    seconds: dict[float, list[float]] = {top_p: [] for top_p in TOP_PS}
    for _ in range(1 + ROUNDS):  # the first step is slower
        for top_p, batch in batches.items():
            began = time.monotonic()
            learner.step(batch)
            seconds[top_p].append(time.monotonic() - began)
    for top_p in TOP_PS[1:]:
        factor = ratios(seconds[top_p][1:], seconds[1.0][1:])
        print(f"a step at top-p {top_p} takes {factor} times as long as at 1")


if __name__ == "__main__":
    main(sys.argv[1:])

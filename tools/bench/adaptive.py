"""Generated tokens to reach an accuracy, under uniform and adaptive sampling, through the real bus.

usage: python -m tools.bench.adaptive [CASE ...]      The cases are refill, grpo and all_signal.
"""

import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from areal_bus.store.lines import stored_rows
from tests.support.models import TOKENS
from tests.support.processes import until
from tests.support.runs import Run, scratch_run, write_rows
from tools.bench import hard_and_easy
from tools.bench.hard_and_easy import FACTS, LENGTH

SEEDS, SAMPLINGS = (0, 1, 2), ("uniform", "adaptive")
LR, LAG, MOST_STEPS, FIRST_STEPS = 3e-4, 2, 400, 800


class Case(NamedTuple):
    kinds: set[str]
    refill: bool
    accuracies: tuple[float, ...]  # where 50%, 70% and 80% of the learnable symbols would be right


_ALL_KINDS = {"easy", "learnable", "impossible"}
CASES = {
    "refill": Case(_ALL_KINDS, True, (0.5, 0.6, 0.65)),
    "grpo": Case(_ALL_KINDS, False, (0.5, 0.6, 0.65)),
    "all_signal": Case({"learnable"}, False, (0.5, 0.7, 0.8)),
}


def teach_the_guesses(folder: Path) -> None:
    """Makes a random model the one that hard_and_easy.py describes."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    prompts_BT = torch.tensor([list(map(TOKENS.index, question)) for question in FACTS])
    guesses_BLG = torch.tensor(
        [[list(map(TOKENS.index, four)) for four in fact.guesses] for fact in FACTS.values()]
    )
    weights_B = torch.tensor([10.0 if fact.kind == "easy" else 1.0 for fact in FACTS.values()])
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, FIRST_STEPS)
    torch.manual_seed(0)
    for _ in range(FIRST_STEPS):
        said_BL = guesses_BLG.gather(2, torch.randint(4, (len(FACTS), LENGTH, 1)))[..., 0]
        logits_BLV = model(torch.cat([prompts_BT, said_BL[:, :-1]], 1), use_cache=False).logits[:, -LENGTH:]
        losses_B = -logits_BLV.log_softmax(-1).gather(2, guesses_BLG).mean((1, 2))
        optimizer.zero_grad()
        (weights_B * losses_B).mean().backward()
        optimizer.step()
        decay.step()
    model.save_pretrained(folder)


def tokens_to_reach(run: Run, case: Case, sampling: str, seed: int) -> list[int]:
    """For each of the case's accuracies: every token that a version before the first so good has sampled."""
    write_rows(run.data, [{"question": name} for name, fact in FACTS.items() if fact.kind in case.kinds])
    workflow = f"{hard_and_easy.__file__}:share_right"
    controller = run.controller(
        f"seed={seed}",
        f"data={{eval: '{run.data}', chat_template: false, sampling: {sampling}}}",
        "eval={every: 2, temperature: 0}",
        f"staleness.max={LAG}",
        f"algorithm={{preset: grpo, refill: {case.refill}}}",
        f"train={{steps: {MOST_STEPS}, batch_size: 16, lr: {LR}}}",
        f"rollout={{group_size: 8, max_new_tokens: {LENGTH}, workflow: '{workflow}'}}",
        "keep={weights: 1, evaluations: 1}",
    )
    roles = [controller, run.worker("generator"), run.worker("trainer")]

    def first_step(accuracy: float) -> int | None:
        return next(
            (row["step"] for row in stored_rows(run.folder.evals) if row["accuracy"] >= accuracy), None
        )

    def is_settled() -> bool:
        """A group that holds such a token is stored by `LAG` steps later."""
        assert all(role.running for role in roles), f"{run.home.name} ended too soon:\n{controller.err}"
        step = first_step(case.accuracies[-1])
        return step is not None and run.folder.rollouts(step + LAG).exists()

    until(is_settled, 3600)
    for role in roles:
        role.kill()
    answers, steps = run.rollouts(), [first_step(accuracy) or 0 for accuracy in case.accuracies]
    tokens = [sum(0 <= version < step for row in answers for version in row["versions"]) for step in steps]
    metrics = run.metrics()[: steps[-1]]
    no_signal = statistics.fmean(row["no_signal_share"] for row in metrics)
    epochs = max(row["epoch"] for row in answers if row["step"] == steps[-1])
    print(f"{run.home.name}: {tokens} tokens, steps {steps}, {epochs} epochs, {no_signal=:.2f}", flush=True)
    return tokens


def main(names: list[str]) -> None:
    lines = ["| Case | Accuracy | Uniform | Adaptive | Ratio | By seed |", "|---|---|---|---|---|---|"]
    with scratch_run() as template:
        teach_the_guesses(model := Path(template.settings["model"]))
        for name in names:
            tokens = {}
            for seed in SEEDS:
                for sampling in SAMPLINGS:
                    run = Run(template.command, template.home / f"{name}-{sampling}-{seed}", model)
                    tokens[sampling, seed] = tokens_to_reach(run, CASES[name], sampling, seed)
            for level, accuracy in enumerate(CASES[name].accuracies):
                uniform, adaptive = ([tokens[side, seed][level] for seed in SEEDS] for side in SAMPLINGS)
                means = " | ".join(f"{statistics.fmean(side):,.0f}" for side in (uniform, adaptive))
                by_seed = ", ".join(
                    f"{ours / theirs:.2f}" for ours, theirs in zip(adaptive, uniform, strict=True)
                )
                lines.append(
                    f"| {name} | {accuracy} | {means} | {sum(adaptive) / sum(uniform):.2f} | {by_seed} |"
                )
    print("\n".join(lines))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"There is no case {min(unknown)}.\n{__doc__}")
    main(sys.argv[1:] or list(CASES))

"""The quickstart's settings against TRL's GRPOTrainer, each with the whole machine in turn.

usage: python -m tools.bench.versus_trl speed [key=value ...]
       python -m tools.bench.versus_trl accuracy HELD_OUT [key=value ...]     seeds 0 to 2, or those given
       python -m tools.bench.versus_trl settings [key=value ...]      tries TRL's, to find the fastest
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from areal_bus.models.source import find_model
from tools.bench.figures import ratios, spread
from tools.bench.sides import Side, started

TRL_SETTINGS = {
    "a group at a time": {},
    "the whole batch at once": {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1},
    "half a group at a time": {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8},
    "static cache": {"cache_implementation": "static"},
    "continuous batching": {"use_transformers_continuous_batching": True},
}
FASTEST = json.dumps(TRL_SETTINGS["a group at a time"])
ROUNDS, OUR_STEPS, TRL_STEPS, TARGET, MOST_STEPS = 3, 10, 2, 0.6, 45


def rate(overrides: Sequence[str], steps: int, trl: str | None = None) -> float:
    """From the first request to the last update, so our pipeline's filling and draining count."""
    with started([*overrides, "train.lr=0", f"train.steps={steps}"], trl) as side:
        began, bus_s = side.until(side.is_generating), side.bus_seconds()
        seconds = side.until_step(steps) - began
        tokens = sum(row["response_tokens"] for row in side.steps())
        bus = "" if trl else f", bus and controller {(side.bus_seconds() - bus_s) / seconds:.1%} of a step"
    print(
        f"{'TRL' if trl else 'ours'}: {tokens / seconds:.1f} tokens/s, {seconds / steps:.1f} s and "
        f"{tokens / steps:.0f} tokens a step, {side.peak_bytes / 1e9:.1f} GB{bus}",
        flush=True,
    )
    return float(tokens / seconds)


def speed(overrides: Sequence[str], trl: str = FASTEST) -> float:
    rounds = [(rate(overrides, OUR_STEPS), rate(overrides, TRL_STEPS, trl)) for _ in range(ROUNDS)]
    ours, theirs = zip(*rounds, strict=True)
    print(f"tokens/s: ours {spread(ours, 0)}, TRL {spread(theirs, 0)}, ratio {ratios(ours, theirs)}")
    return float(statistics.median(ours))


def accuracy(side: Side, step: int, held_out: str) -> float:
    with side.paused(), tempfile.TemporaryDirectory() as model:
        weights = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(find_model(side.config.model), model, ignore=weights, dirs_exist_ok=True)
        for path in side.folder.weights(step).glob("model*"):
            (Path(model) / path.name).symlink_to(path)
        options = ["--config", "quickstart", "--data", held_out]
        command = [sys.executable, "-m", "areal_bus", "eval", model, *options]
        return float(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["accuracy"])


def time_to_target(overrides: Sequence[str], held_out: str, trl: str | None) -> float:
    """Every third version is evaluated off the clock, once three steps' rewards average 0.45."""
    with started([*overrides, f"train.steps={MOST_STEPS + 1}", "bus.lease_s=9999"], trl) as side:
        near = False
        for step in range(3, MOST_STEPS + 1, 3):
            seconds = side.until_step(step)
            near |= statistics.fmean(row["reward_mean"] for row in side.steps()[step - 3 : step]) >= 0.45
            if near:
                found = accuracy(side, step, held_out)
                print(
                    f"{'TRL' if trl else 'ours'} {overrides[-1]}: step {step}, {seconds:.0f} s, {found:.3f}, "
                    f"{side.peak_bytes / 1e9:.1f} GB",
                    flush=True,
                )
                if found >= TARGET:
                    return seconds
    return float("inf")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speed", *overrides]:
            speed(overrides)
        case ["accuracy", held_out, *overrides]:
            chosen = [each for each in overrides if each.startswith("seed=")]
            seeds = [[*overrides, seed] for seed in chosen or ("seed=0", "seed=1", "seed=2")]
            times = [[time_to_target(each, held_out, trl) for trl in (None, FASTEST)] for each in seeds]
            ours, theirs = zip(*times, strict=True)
            print(f"seconds: ours {spread(ours, 0)}, TRL {spread(theirs, 0)}, ratio {ratios(theirs, ours)}")
        case ["settings", *overrides]:
            for name, settings in TRL_SETTINGS.items():
                print(name, end=": ", flush=True)
                try:
                    rate(overrides, 1, json.dumps(settings))
                except RuntimeError as error:
                    print("does not run:", str(error).strip().splitlines()[-1])
        case _:
            sys.exit(__doc__)

"""The quickstart's settings against TRL's, each with the whole machine in turn.

usage: python -m tools.bench.versus_trl speed [options] [key=value ...]
       python -m tools.bench.versus_trl accuracy HELD_OUT [options] [key=value ...]   seeds 0 to 2, or given
       python -m tools.bench.versus_trl settings [--async] [key=value ...]            finds TRL's fastest

--trl NAME,NAME   TRL's setting, as `settings` prints it. Without it, the fastest is found first.
--async           Against AsyncGRPOTrainer, not GRPOTrainer.
--varying         `speed` also times our side with a reward that varies in every group, and gives TRL that.
--rounds 3  --our-steps 10  --trl-steps 2
"""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from areal_bus.models.source import find_model
from tools.bench.figures import ratios, spread
from tools.bench.rewards import VARYING
from tools.bench.sides import Side, started
from tools.bench.trl_settings import ASYNC_CHANGES, CHANGES, combined

ROUNDS, OUR_STEPS, TRL_STEPS, TARGET, MOST_STEPS = 3, 10, 2, 0.6, 45


class Timing(NamedTuple):
    rate: float  # response tokens a second
    seconds: float


def timed(
    overrides: Sequence[str],
    steps: int,
    trl: str | None = None,
    is_async: bool = False,
    limit_s: float = math.inf,
) -> Timing:
    """From the first request to the last update, so our pipeline's filling and draining count."""
    with started([*overrides, "train.lr=0", f"train.steps={steps}"], trl, is_async) as side:
        began, bus_s = side.until(side.is_generating), side.bus_seconds()
        before = side.processor_seconds()
        seconds = side.until_step(steps, limit_s) - began
        trainer_s, others_s = (now - then for now, then in zip(side.processor_seconds(), before, strict=True))
        tokens = sum(
            row["sampled_response_tokens" if is_async else "response_tokens"] for row in side.steps()
        )
        bus = "" if trl else f", bus and controller {(side.bus_seconds() - bus_s) / seconds:.1%} of a step"
    print(
        f"{'TRL' if trl else 'ours'}: {tokens / seconds:.1f} tokens/s, {seconds / steps:.1f} s and "
        f"{tokens / steps:.0f} tokens a step, {side.peak_bytes / 1e9:.2f} GB{bus}, processor time a token "
        f"{trainer_s / tokens * 1e3:.1f} ms where it trains and {others_s / tokens * 1e3:.1f} ms elsewhere",
        flush=True,
    )
    return Timing(tokens / seconds, seconds)


def fastest_setting(overrides: Sequence[str], is_async: bool) -> list[str]:
    """Tries each change in turn, on top of those that helped, and gives it twice their time.

    The asynchronous trainer gets three times, because its steps differ in how many groups they discard.
    """
    changes, best, to_beat = ASYNC_CHANGES if is_async else CHANGES, list[str](), Timing(0, math.inf)
    steps, time_factor = (2, 3) if is_async else (1, 2)
    for change in ([], *([name] for name in changes)):
        names = [*best, *change]
        print(",".join(names) or "fp32", end=": ", flush=True)
        trl = json.dumps(combined(names, changes))
        try:
            found = timed(overrides, steps, trl, is_async, time_factor * to_beat.seconds)
        except TimeoutError as error:
            print(error, flush=True)
            continue
        except RuntimeError as error:
            print("does not run:", str(error).strip().splitlines()[-1])
            continue
        if found.rate > to_beat.rate:
            best, to_beat = names, found
    print("fastest:", ",".join(best) or "fp32", flush=True)
    return best


def speed(
    overrides: Sequence[str],
    trl: str = "{}",
    is_async: bool = False,
    varying: bool = False,
    rounds: int = ROUNDS,
    steps: tuple[int, int] = (OUR_STEPS, TRL_STEPS),
) -> float:
    jobs = {"ours": overrides}
    if varying:
        jobs["ours with a varying reward"] = [*overrides, f"reward.function={VARYING}"]
    their_job = list(jobs.values())[-1]
    found = [
        [
            *(timed(job, steps[0]).rate for job in jobs.values()),
            timed(their_job, steps[1], trl, is_async).rate,
        ]
        for _ in range(rounds)
    ]
    *by_job, theirs = zip(*found, strict=True)
    for name, ours in zip(jobs, by_job, strict=True):
        print(f"tokens/s: {name} {spread(ours, 0)}, TRL {spread(theirs, 0)}, ratio {ratios(ours, theirs)}")
    return float(statistics.median(by_job[0]))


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


def learning(overrides: Sequence[str], held_out: str, trl: str) -> None:
    chosen = [setting for setting in overrides if setting.startswith("seed=")]
    seeds = [[*overrides, seed] for seed in chosen or ("seed=0", "seed=1", "seed=2")]
    times = [[time_to_target(job, held_out, side) for side in (None, trl)] for job in seeds]
    ours, theirs = zip(*times, strict=True)
    print(f"seconds: ours {spread(ours, 0)}, TRL {spread(theirs, 0)}, ratio {ratios(theirs, ours)}")


def main() -> None:
    parser = argparse.ArgumentParser(usage=str(__doc__).partition("usage: ")[2])
    parser.add_argument("command", choices=("speed", "accuracy", "settings"))
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--trl")
    parser.add_argument("--async", dest="is_async", action="store_true")
    parser.add_argument("--varying", action="store_true")
    for name, default in (("--rounds", ROUNDS), ("--our-steps", OUR_STEPS), ("--trl-steps", TRL_STEPS)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_intermixed_args()
    if given.command == "accuracy" and (given.is_async or not given.overrides):
        parser.error("accuracy needs a held-out file, and compares with GRPOTrainer only")
    held_out = given.overrides.pop(0) if given.command == "accuracy" else None
    changes = ASYNC_CHANGES if given.is_async else CHANGES
    if given.trl and given.command != "settings":
        names = [name for name in given.trl.split(",") if name != "fp32"]
        if not changes.keys() >= set(names):
            parser.error(f"--trl takes fp32, or some of {', '.join(changes)}")
    else:
        names = fastest_setting(given.overrides, given.is_async)
    trl = json.dumps(combined(names, changes))
    if held_out:
        learning(given.overrides, held_out, trl)
    elif given.command == "speed":
        steps = given.our_steps, given.trl_steps
        speed(given.overrides, trl, given.is_async, given.varying, given.rounds, steps)


if __name__ == "__main__":
    main()

"""The quickstart's job with a judge that takes a second, against the same with an instant reward.

usage: python -m tools.bench.judge [--one-at-a-time] [--rounds N] [--steps N] [KEY=VALUE ...]
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.support.judge_server import JudgeServer
from tools.bench.figures import ratios, spread
from tools.bench.versus_trl import timed

# The stand-in judge's own rule. The trainer skips groups whose rewards are equal, so the sides need the same.
INSTANT = """
def digits(response, **row):
    return round(sum(map(str.isdigit, response)) / max(len(response), 1), 3)
"""


def judged_rate(overrides: list[str], steps: int, delay_s: float) -> float:
    with JudgeServer(delay_s) as server:
        rate = timed([*server.overrides, *overrides], steps).rate
    print(
        f"  the judge got {len(server.requests)} requests, at most {server.most_at_once} at once", flush=True
    )
    return rate


def main(options: argparse.Namespace, instant: Path) -> None:
    overrides, steps = options.overrides, options.steps
    sides = {
        "instant": lambda: timed([f"reward.function={instant}:digits", *overrides], steps).rate,
        "judge": lambda: judged_rate(overrides, steps, options.delay),
    }
    if options.one_at_a_time:
        serial = [*overrides, "reward.concurrency=1"]
        sides["judge, reward.concurrency=1"] = lambda: judged_rate(serial, steps, options.delay)
    rates = defaultdict(list)
    for number in range(options.rounds):
        for name in reversed(sides) if number % 2 else sides:  # so that a drift in speed favours no side
            print(f"{name}, ", end="", flush=True)
            rates[name].append(sides[name]())
    print(f"instant: {spread(rates['instant'], 0)} tokens/s")
    for name in list(sides)[1:]:
        print(
            f"{name}: {spread(rates[name], 0)} tokens/s, or {ratios(rates[name], rates['instant'])} of that"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--one-at-a-time", action="store_true", help="also run with reward.concurrency=1")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--delay", type=float, default=1.0, help="the judge's seconds for each reply")
    with tempfile.TemporaryDirectory() as folder:
        (reward := Path(folder) / "instant.py").write_text(INSTANT)
        main(parser.parse_args(), reward)

"""usage: python -m tools.bench.spot [--scale SHARE] [--load-s SECONDS] [--seed N]

Three runs at once under `areal-bus train`, each with four generators and answers that take about a minute.
One is left alone. In the others a generator gets SIGKILL every 30 s, and its supervisor starts a new Python
process in its place. One of those two has `generator.save_tokens=false`. It takes about seven minutes.

The processes and the model are real, but the model is tiny, and each engine sleeps for as long as a device of
its own would work. A step of decoding takes a fixed time for up to 16 answers, so a generator that is full
cannot make up for a dead one. Computing a cache, after a move or a swap, costs a tenth as much for a token.

Every sampled token is logged. The rate counts those that were sampled within a steady window, and that were
in a trained group in the end, so it does not depend on where the batches fall. A kill's loss is a share of
the tokens that its victim had sampled for unfinished groups. It is down until its replacement's first token.
Each generator is killed once in 120 s on average, so the best possible share is about 1 - seconds down / 120.
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from areal_bus.system.processes import REPLACES_A_DEAD_PROCESS, python_module
from tests.support.audit import attempts
from tests.support.forking import fork_roles
from tests.support.processes import Call, until
from tests.support.runs import Run, questions, scratch_run, write_rows
from tests.support.token_log import kept_and_lost, log_tokens, never_stop, sampled_tokens, share_lost
from tools.bench.figures import spread

GENERATORS, SLOTS, STEP_S, MAX_LAG = 4, 16, 0.2, 4
PREFILL_TOKEN_S = STEP_S / SLOTS / 10
ANSWER_S, KILL_EVERY_S, WARM_UP_S, WINDOW_S = 60, 30, 75, 300
UNFINISHED = ("running", "ready", "expired")


def act_as_a_device(home: str, answer_tokens: int, load_s: float) -> None:
    """Answers have from half to one and a half times `answer_tokens`. The file `hurry` ends the sleeping."""
    from areal_bus.engines import torch_engine
    from areal_bus.rollout.moving.owned import MovableAnswer

    engine, answer = torch_engine.TorchEngine, MovableAnswer
    step, generate, create = engine._step, answer.generate, torch_engine.create
    cached, due = set[object](), 0.0

    def paced_step(self: Any, arrived: Any) -> Any:
        nonlocal cached, due
        started, finished = time.monotonic(), step(self, arrived)
        batch = [each for each in (*self._decoder.generations, *finished) if each.sampling.on_start]
        prefilled = sum(each.length for each in batch if (each, self.version) not in cached)
        cached = {(each, self.version) for each in batch}
        if batch and not Path(home, "hurry").exists():
            due = max(due, started - STEP_S / 4) + STEP_S + PREFILL_TOKEN_S * prefilled
            time.sleep(max(due - time.monotonic(), 0))
        return finished

    async def of_its_own_length(self: Any, prompt: Any, sampling: Any) -> Any:
        tokens = round(answer_tokens * random.Random(self.name).uniform(0.5, 1.5))
        return await generate(self, prompt, replace(sampling, max_new_tokens=tokens))

    def create_slowly(*arguments: Any) -> Any:
        time.sleep(load_s)
        return create(*arguments)

    for owner, name, new in (
        (engine, "_step", paced_step),
        (answer, "generate", of_its_own_length),
        (torch_engine, "create", create_slowly),
    ):
        setattr(owner, name, new)
    log_tokens(home)
    never_stop()


def prepare_the_supervisor(home: str, answer_tokens: int, load_s: float, forks_replacements: bool) -> None:
    """The first processes are forked, to save memory."""
    act_as_a_device(home, answer_tokens, load_s)
    fork_roles()
    fork = asyncio.create_subprocess_exec
    program = f"""
import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tools.bench.spot import act_as_a_device; act_as_a_device({home!r}, {answer_tokens}, {load_s})
from areal_bus.cli.app import main; main()
"""

    async def start(*command: Any, **options: Any) -> Any:
        if REPLACES_A_DEAD_PROCESS in options["env"] and not forks_replacements:
            command = sys.executable, "-c", program, *command[len(python_module("areal_bus")) :]
        return await fork(*command, **options)

    asyncio.create_subprocess_exec = start


class Side:
    def __init__(self, name: str, scratch: Run, arguments: argparse.Namespace, *settings: str) -> None:
        home, scale = scratch.home / name.replace(" ", "-"), arguments.scale
        self.name, self.run = name, Run(scratch.command, home, scratch.settings["model"])
        self.kills: dict[int, float] = {}  # the time of each, by pid
        self._random, tokens = random.Random(arguments.seed), round(ANSWER_S * scale / STEP_S)
        write_rows(self.run.data, questions(1000))
        settings += (
            f"generator.workers={GENERATORS}",
            f"generator.max_concurrent={SLOTS}",
            "generator.long_answer_tokens=1",  # a real model's answers of a minute are above the default
            f"rollout.max_new_tokens={2 * tokens}",
            "reward.truncated=grade",
            "train={steps: 9999, batch_size: 8}",
            f"staleness.max={MAX_LAG}",
            "keep.weights=2",
            f"bus.heartbeat_s={scale}",
            f"recovery.backoff_s={scale}",
        )
        prepare = prepare_the_supervisor, str(home), tokens, arguments.load_s * scale, scale < 1
        self.training = self.run.command("train", self.run.config, *settings, prepare=prepare)

    def has_started(self) -> bool:
        assert self.training.running, self.training.err
        time.sleep(0.2)  # the log is slow to read
        return len({token.pid for token in sampled_tokens(self.run)}) == GENERATORS

    def kill_a_generator(self) -> None:
        generators = [worker for worker in self.run.status().workers if worker.role == "generator"]
        victim = self._random.choice([worker for worker in generators if worker.load] or generators)
        os.kill(victim.pid, signal.SIGKILL)
        self.kills[victim.pid] = time.monotonic()

    def finish(self) -> None:
        """The bound on lag makes every group that has begun train within these steps."""
        (self.run.home / "hurry").touch()
        last = len(self.run.metrics()) + MAX_LAG + 2
        until(lambda: len(self.run.metrics()) >= last or not self.training.running, 600)
        assert self.training.running, self.training.err
        Call("stop", self.run.folder.path).succeed()
        self.training.wait()

    def figures(self, start: float, end: float) -> tuple[float, list[str]]:
        """Tokens a second, and the table's other cells."""
        kept, lost = kept_and_lost(self.run)
        rate = sum(start <= token.time < end for token in kept) / (end - start)
        fates = {f"g{position}": states[-1] for position, states in attempts(self.run).items()}
        assert not any(fates[token.group] in UNFINISHED for token in lost if token.time < end)
        dropped = sum(fate not in ("trained", *UNFINISHED) for fate in fates.values())
        batches = Counter((token.pid, token.time) for token in kept + lost if start <= token.time < end)
        cells = [f"{batches.total() / len(batches) / SLOTS:.0%}", str(dropped)]
        if not self.kills:
            return rate, [*cells, "", "", ""]
        first_tokens = sorted({token.pid: token.time for token in sorted(kept + lost, reverse=True)}.values())
        away_s = [back - at for at, back in zip(self.kills.values(), first_tokens[GENERATORS:], strict=False)]
        sampled = {token.pid for token in kept + lost}
        victims = [pid for pid, at in self.kills.items() if at >= start and pid in sampled]
        shares = [100 * share_lost(kept, lost, pid) for pid in victims]
        return rate, [*cells, str(len(victims)), spread(shares, 1), spread(away_s, 1)]


def main(arguments: argparse.Namespace) -> None:
    every_s = KILL_EVERY_S * arguments.scale
    with scratch_run() as scratch:
        sides = [
            Side("Undisturbed", scratch, arguments),
            Side("Killed", scratch, arguments),
            Side("Killed without saving", scratch, arguments, "generator.save_tokens=false"),
        ]
        until(lambda: all(side.has_started() for side in sides), 600)
        begun = time.monotonic()
        start, end = (begun + seconds * arguments.scale for seconds in (WARM_UP_S, WARM_UP_S + WINDOW_S))
        # The two sides take turns, so that their new processes do not start on the same cores at once.
        for number in range(2, 2 * (WARM_UP_S + WINDOW_S) // KILL_EVERY_S):
            time.sleep(max(begun + (number + 0.2) * every_s / 2 - time.monotonic(), 0))
            sides[1 + number % 2].kill_a_generator()
        time.sleep(max(end - time.monotonic(), 0))
        for side in sides:
            side.finish()
        figures = [side.figures(start, end) for side in sides]
    print(f"Full engines that never swap would sample {GENERATORS * SLOTS / STEP_S:.0f} tokens/s.\n")
    print(
        "| Run | Tokens/s | Share | Slots used | Groups dropped | Kills | % lost in a kill | Seconds down |"
    )
    print("|---" * 8 + "|")
    for side, (rate, cells) in zip(sides, figures, strict=True):
        print("|", " | ".join([side.name, f"{rate:.0f}", f"{rate / figures[0][0]:.1%}", *cells]), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="below 1: shorter times, and forked restarts"
    )
    parser.add_argument("--load-s", type=float, default=0.0, help="how much longer an engine takes to start")
    parser.add_argument("--seed", type=int, default=0, help="of the choice of victims")
    main(parser.parse_args())

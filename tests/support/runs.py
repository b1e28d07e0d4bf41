"""A run of a tiny model, driven through the command line."""

import itertools
import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
import uvloop
import yaml

from areal_bus.events import AskStatus
from areal_bus.observe.rollouts import answer_rows
from areal_bus.observe.status import Target
from areal_bus.store.folder import RunFolder
from tests.support.models import make_model, worst_logprob_gap
from tests.support.processes import Command, until

VOWELS = f"{Path(__file__).with_name('rewards.py')}:vowels"
WORKERS = ("generator", "reward", "trainer")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def questions(count, **columns):
    return [{"question": f"what is {number}?", **columns} for number in range(count)]


class Run:
    def __init__(self, command, home, model):
        home.mkdir()
        self.command = command
        self.home = home
        self.folder = RunFolder(home / "run")
        self.data = write_rows(home / "train.jsonl", questions(40))
        self.config = home / "config.yaml"
        self.settings = {
            "model": str(model),
            "output": str(self.folder.path),
            "data": {"train": str(self.data)},
            "reward": {"function": VOWELS, "processes": 1},
            "rollout": {"group_size": 4, "max_new_tokens": 16},
            "train": {"steps": 3, "batch_size": 2, "lr": 1e-3},
            "keep": {"rollouts": "all", "weights": "all"},
            "bus": {"heartbeat_s": 0.1},
        }
        self.config.write_text(yaml.safe_dump(self.settings))

    def eval_set(self, rows, name="held"):
        return f"data.eval.{name}={write_rows(self.home / f'{name}.jsonl', rows)}"

    def controller(self, *overrides, **options):
        controller = self.command(
            "run", "--role", "controller", "--config", self.config, *overrides, **options
        )
        controller.wait_for_log("join with")
        return controller

    def worker(self, role, *arguments, **options):
        return self.command(
            "run", "--role", role, "--controller", self.folder.info().address, *arguments, **options
        )

    def start(self, *overrides):
        return {"controller": self.controller(*overrides)} | {role: self.worker(role) for role in WORKERS}

    def finish(self, *overrides):
        roles = self.start(*overrides)
        succeed(roles.values())
        return roles

    def status(self):
        return uvloop.run(Target(self.folder, None).ask(AskStatus()))

    def metrics(self):
        text = self.folder.metrics.read_text() if self.folder.metrics.exists() else ""
        return read_rows(text.rpartition("\n")[0])

    def evals(self):
        return read_rows(self.folder.evals.read_text())

    def rollouts(self):
        return list(answer_rows(self.folder))

    def wait_for_step(self, step):
        until(lambda: len(self.metrics()) >= step)

    def worst_logprob_gap(self, temperature=1.0):
        folders = self.folder.numbered("weights")
        return max(
            worst_logprob_gap(
                folders, row["prompt_ids"], row["response_ids"], row["logprobs"], row["versions"], temperature
            )
            for row in self.rollouts()
            if row["response_ids"]
        )


@contextmanager
def commands_in(folder, **defaults):
    """A function that starts commands, all of which are killed at the end."""
    started, numbers = [], itertools.count()

    def start(*arguments, **options):
        started.append(Command(arguments, folder / f"command-{next(numbers)}", **defaults | options))
        return started[-1]

    try:
        yield start
    finally:
        for command in started:
            command.kill()


@contextmanager
def scratch_run(on_gpu=False):
    """For benchmarks: a run in a temporary folder, with a key of its own."""
    with (
        tempfile.TemporaryDirectory() as name,
        commands_in(folder := Path(name), fork_graders=False) as command,
    ):
        os.environ.update(
            {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}, XDG_CONFIG_HOME=name, OMP_NUM_THREADS="1"
        )
        os.environ.pop("AREAL_BUS_KEY_FILE", None)
        torch.set_num_threads(1)  # as in the roles, or sums would round differently
        transformers.logging.disable_progress_bar()
        yield Run(command, folder / "run", make_model(folder / "model", tie_word_embeddings=True))


def succeed(commands):
    """Fails as soon as any does, rather than waiting for the others in vain."""
    commands = list(commands)
    until(
        lambda: (
            not any(command.running for command in commands)
            or any(not command.running and command.wait() for command in commands)
        ),
        250,
    )
    for command in sorted(commands, key=lambda command: command.running):
        command.succeed()


def announce_the_end_briefly():
    """For `prepare`, in a controller that will miss a goodbye and so repeat the end to the last."""
    from areal_bus_roles import controller

    controller.END_INTERVAL_S = 0.05

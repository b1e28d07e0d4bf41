"""For tools.bench.scale: a controller and its stand-in workers, from this checkout or from a release."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import uvloop
import yaml

from areal_bus.events import AskStatus, Status
from areal_bus.observe.status import Target
from areal_bus.store.folder import RunFolder

ROOT = Path(__file__).parents[2]
USUAL_FILE_LIMIT = 1024
Figures = dict[str, Any]


class Side(NamedTuple):
    name: str
    root: Path
    file_limit: int  # the soft limit with which its controller starts
    overrides: tuple[str, ...] = ()


class Load(NamedTuple):
    steps: int
    batch: int = 128
    answers: int = 16
    tokens: int = 8000
    max_lag: int = 4
    max_concurrent: int = 16

    @property
    def all_tokens(self) -> int:
        return self.steps * self.batch * self.answers * self.tokens


CHECKOUT = Side("this checkout", ROOT, USUAL_FILE_LIMIT)
NOT_SAVING = CHECKOUT._replace(name="without saving tokens", overrides=("generator.save_tokens=false",))


def unpack_release(commit: str, folder: Path) -> Side:
    """The release cannot take 256 workers under the usual limit, so it gets the hard one."""
    folder.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    for name in ("roles", "configs"):
        (folder / f"areal_bus_{name}").symlink_to(name)
    return Side(commit, folder, resource.getrlimit(resource.RLIMIT_NOFILE)[1])


class ScaleRun:
    def __init__(self, side: Side, home: Path, stack: ExitStack) -> None:
        self.folder = RunFolder(home / "run")
        self._side, self._home, self._stack = side, home, stack
        self._log = home / "controller.log"
        self._workers: list[subprocess.Popen[bytes]] = []

    def start_controller(self, settings: dict[str, Any]) -> None:
        (config := self._home / "config.yaml").write_text(yaml.safe_dump(settings))
        limits = self._side.file_limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        self.controller = self._start(
            [
                "-m",
                "areal_bus",
                "run",
                "--role",
                "controller",
                "--config",
                str(config),
                *self._side.overrides,
            ],
            stderr=self._stack.enter_context(self._log.open("w")),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits),
        )
        while "join with" not in self._log.read_text():
            self.pause(0.1)

    def start_workers(self, **job: Any) -> None:
        """`job` has fields of scale_workers.Job."""
        job |= {"address": self.folder.address.read_text().strip(), "controller_pid": self.controller.pid}
        script = Path(__file__).with_name("scale_workers.py")
        self._workers.append(self._start([str(script), json.dumps(job)], stdout=subprocess.PIPE))

    def status(self) -> Status:
        return uvloop.run(Target(self.folder, None).ask(AskStatus()))

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)
        if any(process.poll() for process in (self.controller, *self._workers)):
            last_words = self._log.read_text()[-3000:]
            sys.exit(f"A process of {self._side.name} failed. The controller said:\n{last_words}")

    def finish(self, load: Load) -> Figures:
        """What the workers that were started last have measured."""
        while any(process.poll() is None for process in (self.controller, *self._workers)):
            self.pause(0.2)
        self.pause(0)
        rows = map(json.loads, self.folder.metrics.read_text().splitlines())
        assert sum(row["response_tokens"] for row in rows) == load.all_tokens
        assert 1 not in self.folder.numbered("rollouts"), "both sides must pay for deleting old batches"
        return dict(json.loads(self._workers[-1].communicate()[0]))

    def _start(self, arguments: list[str], **options: Any) -> subprocess.Popen[bytes]:
        environment = os.environ | {"PYTHONPATH": str(self._side.root)}
        process = subprocess.Popen(
            [sys.executable, "-P", *arguments], cwd=self._home, env=environment, **options
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@contextmanager
def running(side: Side, model: Path, load: Load) -> Iterator[ScaleRun]:
    os.sync()  # so that no run pays for the last one's writes
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        home = Path(name)
        run, data = ScaleRun(side, home, stack), home / "train.jsonl"
        rows = ({"question": f"what is {number}?", "answer": str(number)} for number in range(40))
        data.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        run.start_controller(
            {
                "model": str(model),
                "output": str(run.folder.path),
                "data": {"train": str(data)},
                "reward": {"function": "math"},
                "rollout": {"group_size": load.answers, "max_new_tokens": load.tokens},
                "train": {"steps": load.steps, "batch_size": load.batch},
                "staleness": {"max": load.max_lag},
                "generator": {"max_concurrent": load.max_concurrent},
                "keep": {"rollouts": 1},
                "bus": {"heartbeat_s": 1},
            }
        )
        yield run

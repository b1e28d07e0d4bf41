"""Our `train` or TRL's on one config, watched from outside in the same way."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import uvloop

from areal_bus import load_config
from areal_bus.config.render import commented
from areal_bus.errors import RunFailed
from areal_bus.events import AskStatus
from areal_bus.observe.status import Target
from areal_bus.store.folder import RunFolder


class Side:
    def __init__(self, home: Path, overrides: Sequence[str], trl: str | None, is_async: bool = False) -> None:
        self.config = load_config("quickstart", [f"output={home}/run", "data.eval=null", *overrides])
        self.folder, self.peak_bytes, self._log = RunFolder(self.config.output), 0, home / "log"
        (file := home / "config.yaml").write_text(commented(self.config))
        module = "tools.bench.trl_async_side" if is_async else "tools.bench.trl_side"
        arguments = [module, str(file), trl] if trl else ["areal_bus", "train", str(file)]
        self._is_ours, self._began = not trl, time.monotonic()
        self._used: dict[int, tuple[bool, float]] = {}  # by process: whether it trains, and its seconds
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                stdout=log,
                stderr=log,
                env=os.environ | {"XDG_CONFIG_HOME": str(home)},
            )
        os.environ["AREAL_BUS_KEY_FILE"] = str(home / "areal-bus" / "key")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def process_tree(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def steps(self) -> list[dict[str, Any]]:
        text = self.folder.metrics.read_text() if self.folder.metrics.exists() else ""
        return [json.loads(line) for line in text.rpartition("\n")[0].splitlines()]

    def is_generating(self) -> bool:
        if not self._is_ours:
            return (self.folder.path / "started").exists()
        with suppress(RunFailed):
            return (
                self.folder.status.exists()
                and uvloop.run(Target(self.folder, None).ask(AskStatus())).running_groups > 0
            )
        return False

    def until(self, condition: Callable[[], bool], limit_s: float = math.inf) -> float:
        deadline = self.seconds + limit_s
        while not condition():
            if self.seconds > deadline:
                raise TimeoutError(f"not done after {limit_s:.0f} s")
            if self._process.poll() is not None and not condition():
                raise RuntimeError(self._log.read_text()[-2000:])
            with suppress(psutil.Error):
                self._note_usage(self.process_tree())
            time.sleep(0.2)
        return self.seconds

    def _note_usage(self, processes: list[psutil.Process]) -> None:
        # Shared pages count once for each process, which overstates our side's memory.
        self.peak_bytes = max(self.peak_bytes, sum(process.memory_info().rss for process in processes))
        for process in processes:
            with suppress(psutil.Error):
                if words := process.cmdline():  # one that is ending has none
                    trains = "trainer" in words if self._is_ours else process.pid == self._process.pid
                    self._used[process.pid] = trains, sum(process.cpu_times()[:2])

    def until_step(self, step: int, limit_s: float = math.inf) -> float:
        return self.until(lambda: len(self.steps()) >= step, limit_s)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspend every process. The pause does not count in `seconds`."""
        processes, since = self.process_tree(), time.monotonic()
        for process in processes:
            process.suspend()
        yield
        for process in reversed(processes):
            process.resume()
        self._began += time.monotonic() - since

    def processor_seconds(self) -> tuple[float, float]:
        """Of the process that trains, and of all others, as last seen. GRPOTrainer's also generates."""
        trainer = sum(seconds for trains, seconds in self._used.values() if trains)
        return trainer, sum(seconds for _, seconds in self._used.values()) - trainer

    def bus_seconds(self) -> float:
        """Processor time of the whole controller, and of every other role's event loop and sockets."""
        ticks = 0
        for process in self.process_tree():
            words = process.cmdline()
            for thread in Path(f"/proc/{process.pid}/task").iterdir() if "--role" in words else ():
                with suppress(OSError):
                    name, _, fields = (thread / "stat").read_text().rpartition(") ")
                    if "controller" in words or "ZMQ" in name or thread.name == str(process.pid):
                        ticks += sum(map(int, fields.split()[11:13]))
        return ticks / os.sysconf("SC_CLK_TCK")

    def end(self) -> None:
        for process in self.process_tree():
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()


@contextmanager
def started(overrides: Sequence[str], trl: str | None = None, is_async: bool = False) -> Iterator[Side]:
    with tempfile.TemporaryDirectory() as home:
        os.environ.pop("AREAL_BUS_KEY_FILE", None)
        side = Side(Path(home), overrides, trl, is_async)
        try:
            yield side
        finally:
            side.end()

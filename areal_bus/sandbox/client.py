"""The grader's side of the sandbox: it starts programs, reads what they print, and ends them."""

import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from areal_bus.config.schema import SandboxConfig
from areal_bus.errors import UserError
from areal_bus.sandbox.files import devnull, memory_file, pipe
from areal_bus.sandbox.inside.confine import readable_paths

_HERE = Path(__file__).parent
_LONGEST_IMPORT_S = 120.0
_GYM_MB = 512  # of address space for the library itself, or a low limit would fail every answer
_PROBE = """
import os, socket
for attempt in (lambda: open({path!r}), socket.socket, lambda: os.fork() or os._exit(0)):
    try:
        attempt()
    except OSError:
        print("refused")
"""


class Outcome(NamedTuple):
    output: str
    status: int
    stopped: str | None  # the limit that it ran into

    @property
    def succeeded(self) -> bool:
        return self.status == 0 and not self.stopped


class Sandbox:
    def __init__(self, config: SandboxConfig, on_run: Callable[[float], None] = lambda _: None) -> None:
        """`on_run` is called before each program, with the most seconds that it may take."""
        self._config = config
        self._on_run = on_run
        self._launcher: subprocess.Popen[bytes] | None = None
        self._with_pytest: Sandbox | None = None
        self._with_gym: Sandbox | None = None
        self._scorers: set[str] = set()  # those that this launcher has made

    def start(self) -> None:
        """Use the first kind of sandbox in which a trial program cannot open a file or a socket, or fork."""
        reasons = []
        for kind in ("landlock", "bubblewrap") if self._config.kind == "auto" else (self._config.kind,):
            if not (reason := self._try(kind)):
                return
            self.close()
            reasons.append(f"{kind}: {reason}")
        raise UserError(
            f"there is no sandbox for the model's programs here ({'; '.join(reasons)}). It takes "
            "libseccomp, and Landlock (Linux 5.13) or bubblewrap. To run them unconfined all the same, "
            "set sandbox.kind=none."
        )

    def close(self) -> None:
        for other in filter(None, (self._with_pytest, self._with_gym)):
            other.close()
        self._scorers.clear()
        if launcher := self._launcher:
            self._launcher = None
            self._control.close()
            launcher.kill()
            launcher.communicate()

    def run(self, program: str, given: str, as_a_tool: bool = False) -> Outcome:
        """`given` is its standard input. A tool also shows its error, and the value of its last line."""
        return self._run_job({"program": program, "as_a_tool": as_a_tool}, given, shows_errors=as_a_tool)

    def score_for_gym(self, name: str, options: dict[str, Any], entry: Any, answer: str) -> Outcome:
        """Its output is what that generator of reasoning-gym gives the answer."""
        config = self._config.model_copy(update={"memory_mb": self._config.memory_mb + _GYM_MB})
        other = self._with_gym = self._with_gym or Sandbox(config, self._on_run)
        options_json = json.dumps(options)
        other._prepare()
        if (request := f"gym {name} {options_json}") not in other._scorers:
            self._on_run(_LONGEST_IMPORT_S)
            other._control.send(request.encode())
            if (reply := other._control.recv(4096).decode()) != "ready":
                raise UserError(
                    f"the sandbox cannot load reasoning-gym's {name}: {reply or 'it died'}. "
                    "Each reward worker needs the [reasoning-gym] extra."
                )
            other._scorers.add(request)
        return other._run_job({"gym": name, "options_json": options_json, "entry": entry, "answer": answer})

    def check(self, program: dict[str, Any], checks: dict[str, Any]) -> str:
        """Run tests against a program, each in a sandbox of its own. Returns what the tests report."""
        self._prepare()
        uses_pytest = checks.get("pytest") or re.search("pytest|unittest", checks.get("script", ""))
        tester = self._pytest_sandbox() if uses_pytest else self
        with ExitStack() as ours:
            with ExitStack() as theirs:
                requests, request_writer = pipe(theirs, theirs)
                replies, reply_writer = pipe(theirs, theirs)
                result, result_writer = pipe(ours, theirs)
                quiet = [devnull(theirs)] * 3
                served = self._fork(*quiet, memory_file(json.dumps(program), theirs), requests, reply_writer)
                ours.callback(self._ask, [served, 0])
                job = memory_file(json.dumps(checks), theirs)
                tests = tester._fork(*quiet, job, replies, request_writer, result_writer)
            outcome = tester._collect(tests, result)
            return outcome.output if outcome.succeeded else ""

    @property
    def timeout_s(self) -> float:
        return self._config.timeout_s

    def _run_job(self, job: dict[str, Any], given: str = "", shows_errors: bool = False) -> Outcome:
        self._prepare()
        with ExitStack() as ours:
            with ExitStack() as theirs:
                output, output_writer = pipe(ours, theirs)
                errors = output_writer if shows_errors else devnull(theirs)
                job_file = memory_file(json.dumps(job), theirs)
                pid = self._fork(memory_file(given, theirs), output_writer, errors, job_file)
            return self._collect(pid, output)

    def _pytest_sandbox(self) -> "Sandbox":
        """A second launcher that has imported pytest, which would make all forks of the first one slower."""
        other = self._with_pytest = self._with_pytest or Sandbox(self._config, self._on_run)
        other._prepare()
        other._control.send(b"pytest")
        other._control.recv(64)
        return other

    def _prepare(self) -> None:
        if self._launcher and self._launcher.poll() is not None:
            self.close()
        if not self._launcher:
            self.start()
        self._on_run(2 * self._config.timeout_s)

    def _try(self, kind: str) -> str | None:
        """What is wrong with this kind, if anything."""
        if kind == "bubblewrap" and not shutil.which("bwrap"):
            return "bwrap is not installed"
        self._launch(kind)
        with tempfile.NamedTemporaryFile() as private:
            try:
                outcome = self.run(_PROBE.format(path=private.name), "", as_a_tool=True)
            except (OSError, ValueError):
                assert self._launcher
                lines = self._launcher.communicate()[1].decode(errors="replace").strip().splitlines()
                return lines[-1] if lines else "it did not start"
        confined = kind == "none" or outcome.output.split() == ["refused"] * 3
        return None if outcome.succeeded and confined else "a trial program was not confined, or did not run"

    def _launch(self, kind: str) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        start = f"import sys; sys.path.append({str(_HERE)!r}); import inside.launcher as it; it.main()"
        arguments = map(str, (theirs.fileno(), kind, self._config.timeout_s, self._config.memory_mb))
        command = [sys.executable, "-P", "-B", "-X", "utf8", "-c", start, *arguments]
        environment = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        with theirs:
            self._launcher = subprocess.Popen(
                [*_bubblewrap(), *command] if kind == "bubblewrap" else command,
                env=environment,
                cwd="/",
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )

    def _fork(self, *files: int) -> int:
        socket.send_fds(self._control, [b"fork"], files)
        return int(self._control.recv(64))

    def _ask(self, request: list[float]) -> int:
        self._control.send(json.dumps(request).encode())
        return int(self._control.recv(64))

    def _collect(self, pid: int, output: int) -> Outcome:
        deadline = time.monotonic() + 2 * self._config.timeout_s
        printed, stopped = bytearray(), None
        while not stopped:
            if not select.select([output], [], [], max(deadline - time.monotonic(), 0))[0]:
                stopped = "it ran out of time"
            elif not (data := os.read(output, 1 << 16)):
                break
            else:
                printed += data
                stopped = "it printed too much" if len(printed) > self._config.output_mb * (1 << 20) else None
        status = self._ask([pid, 0 if stopped else deadline - time.monotonic()])
        if not stopped and status in (-signal.SIGKILL, -signal.SIGXCPU):
            stopped = "it ran out of time"
        return Outcome(printed.decode(errors="replace"), status, stopped)


def _bubblewrap() -> list[str]:
    """A file system that holds only Python and the system's libraries."""
    python = Path(sys.executable)
    wanted = [*readable_paths(), _HERE / "inside", python, Path(sys.prefix) / "pyvenv.cfg"]
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    for path in map(str, wanted):
        command += ["--dev-bind-try" if path.startswith("/dev/") else "--ro-bind-try", path, path]
    return command

"""Training from Python, and reading a run's answers."""

import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from areal_bus.config.load import load_config
from areal_bus.config.render import commented
from areal_bus.config.schema import Config
from areal_bus.errors import RunFailed, UserError
from areal_bus.observe.rollouts import group_rows
from areal_bus.observe.stored_groups import Selection, stored_groups
from areal_bus.observe.vocabularies import require_vocabulary
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows
from areal_bus.system.encoding import from_system, to_system
from areal_bus.system.processes import child_environment, python_module

_INSIDE_A_RUN = "AREAL_BUS_INSIDE_A_RUN"


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path | None  # None if the run was stopped before its last step
    metrics: list[dict[str, Any]] = field(repr=False)
    evaluations: list[dict[str, Any]] = field(repr=False)


def train(
    config: str | Path | Mapping[str, Any] | Config,
    overrides: Sequence[str] = (),
    *,
    reward: Callable[..., Any] | None = None,
) -> Result:
    """Do what `areal-bus train` does, and return when the run has ended. The same call resumes it.

    `reward` takes the place of `reward.function`. Raises UserError for a mistake in the input, and RunFailed
    if the run fails. An interrupt checkpoints the run, and is then raised. So does SIGTERM, as SystemExit.
    """
    if _INSIDE_A_RUN in os.environ:
        raise UserError(
            "a worker imported your file, which called areal_bus.train again. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    settings = load_config(config, overrides)
    if reward is not None:
        own_reward = settings.reward.model_copy(update={"function": from_system(_spec_of(reward))})
        settings = settings.model_copy(update={"reward": own_reward})
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        print(commented(settings), file=file, flush=True)
        with _signals_as_exits():
            _run(python_module("areal_bus", "train", file.name))
    folder = RunFolder(to_system(settings.output))
    is_finished = json.loads(folder.status.read_bytes())["state"] == "finished"
    model = folder.final if is_finished else None
    return Result(folder.path, model, stored_rows(folder.metrics), stored_rows(folder.evals))


def rollouts(
    run: str | Path,
    *,
    text: bool = False,
    eval: bool = False,
    step: int | str | Iterable[int | str] | None = None,
    source: str | Iterable[str] | None = None,
    row: int | Iterable[int] | None = None,
    min_reward: float | None = None,
    max_reward: float | None = None,
    tokenizer: str | Path | None = None,
) -> Iterator[dict[str, Any]]:
    """The rows that `areal-bus rollouts` prints with the options of these names, read as they are needed."""
    folder = RunFolder.existing(run)
    steps = list(map(str, _listed(step)))
    selection = Selection(eval, steps, _listed(source), _listed(row), min_reward, max_reward)
    groups = stored_groups(folder, selection, warnings.warn)
    vocabulary = require_vocabulary(folder, tokenizer) if text else None
    return (answer for stored in groups for answer in group_rows(stored, vocabulary, folder))


def _listed(given: object) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _spec_of(function: Callable[..., Any]) -> str:
    """The function as FILE.py:NAME, because graders run in other processes and must import it."""
    module, name = inspect.getmodule(function), getattr(function, "__name__", "")
    file = getattr(module, "__file__", None) or ""
    if not (file.endswith(".py") and Path(file).is_file() and callable(getattr(module, name, None))) or (
        getattr(function, "__qualname__", name) != name
    ):
        raise UserError(
            "reward must be a function at the top level of a .py file, for other processes to import. "
            "In a notebook, save it with %%writefile rewards.py, and import it from there."
        )
    return f"{Path(file).resolve()}:{name}"


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit. Unhandled, they would end the run without a checkpoint."""
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    unhandled = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]

    def exit_once(received: int, _: object) -> NoReturn:
        for number in unhandled:
            signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + received)

    for number in unhandled:
        signal.signal(number, exit_once)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def _run(command: list[str]) -> None:
    """Train in a child process, because a notebook already has an event loop and signal handlers."""
    last_lines: deque[str] = deque(maxlen=200)
    interrupt: KeyboardInterrupt | None = None
    environment = child_environment({_INSIDE_A_RUN: "1", "PYTHONIOENCODING": "utf-8"})
    environment.pop("FORCE_COLOR", None)  # a notebook sets it, and would get each frame of the live line
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        assert process.stdout
        while process.returncode is None:
            try:
                for line in process.stdout:
                    last_lines.append(line)
                    print(line, end="", file=sys.stderr, flush=True)
                process.wait()
            except KeyboardInterrupt as error:
                interrupt = error
                process.send_signal(signal.SIGINT)
            except BaseException:
                process.terminate()
                process.communicate()
                raise
    if interrupt:
        raise interrupt
    if process.returncode:
        _, found, message = "".join(["\n", *last_lines]).partition("\nerror: ")
        kind = UserError if process.returncode == UserError.exit_status else RunFailed
        raise kind(message.strip() if found else f"`areal-bus train` ended with status {process.returncode}.")

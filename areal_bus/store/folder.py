"""The run folder: where each thing lies, and who may write there."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import BaseModel, Field

from areal_bus.errors import EndsTheRun, UserError
from areal_bus.records import Role
from areal_bus.store.damage import repair_advice
from areal_bus.store.files import leftover_of, move_into_place, remove, write_atomically
from areal_bus.store.lock import RunLock

FORMAT = 2
Kind = Literal["weights", "checkpoints", "rollouts", "evaluations", "staging", "waiting"]
_NUMBERED = re.compile(r"(0|[1-9][0-9]*)(\.msgpack)?")  # and not a user's own 200.bak
_ANSWERS = re.compile(r"[\w-]+-[0-9a-f]{16}\.msgpack")


class Parent(BaseModel):
    """The run that a branch was made from."""

    path: str
    id: str
    step: int


class RunInfo(BaseModel):
    """What identifies a run, and where its controller last listened."""

    format: int = FORMAT
    id: str
    model_fingerprint: str
    data_fingerprint: str
    exact_model_fingerprint: str | None = None  # the other reads only samples of the weights
    code_fingerprints: dict[Role, str] = {}  # of the user's own functions, at the last start
    model_commit: str | None = None  # of a hub model
    teacher_fingerprint: str | None = Field(default=None, exclude_if=lambda value: value is None)
    teacher_commit: str | None = Field(default=None, exclude_if=lambda value: value is None)
    parent: Parent | None = None
    former_ids: list[str] = []  # a repair that goes back gives the run a new one
    pid: int = 0
    address: str = ""
    ports: dict[str, int] = {}

    def as_text(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.ledger = self.path / "ledger.sqlite"
        self.ledger_files = self.ledger, self.path / "ledger.sqlite-wal"
        self.history = self.path / "history.jsonl"
        self.set_aside = self.path / "set-aside"
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "eval.jsonl"
        self.activity = self.path / "activity.jsonl"
        self.status = self.path / "status.json"
        self.data_reading = self.path / "data_reading.json"
        self.splits = self.path / "splits.json"  # the changes that cluster.rebalance made
        self.final = self.path / "final"
        self.logs = self.path / "logs"
        self.trackers = self.path / "trackers"
        self.scratch = self.path / "scratch"  # of commands, on several nodes
        self.saved_tokens = self.path / "waiting" / "tokens"  # only while a controller runs
        self.launch = self.path / "launch"
        self.address = self.path / "address"  # for shell scripts
        self.run_info = self.path / "run.json"
        self.lock = RunLock(self.path / "controller.lock")

    @classmethod
    def existing(cls, path: str | Path) -> Self:
        folder = cls(Path(path).expanduser())
        if not folder.holds_a_run():
            if folder.has_parts_of_a_run():
                raise UserError(f"{folder.run_info} is missing. {repair_advice(folder.path)}")
            fault = "not a run folder" if folder.path.exists() else "no such file or folder"
            raise UserError(f"{path}: {fault}. Give the `output` of a run that has started.")
        folder.info()
        return folder

    def weights(self, version: int) -> Path:
        return self.path / "weights" / str(version)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / str(step)

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"{step}.msgpack"

    def evaluation(self, step: int) -> Path:
        return self.path / "evaluations" / str(step)

    def evaluation_files(self, step: int) -> list[Path]:
        """Only ours. Earlier releases left the name `evaluations` free, so users may have files there too."""
        return [path for path in self.evaluation(step).glob("*") if _ANSWERS.fullmatch(path.name)]

    def waiting(self, number: int) -> Path:
        return self.path / "waiting" / f"{number}.msgpack"

    def image(self, digest: str) -> Path:
        return self.path / "images" / digest

    def bookmark(self, tracker: str) -> Path:
        return self.trackers / f"{tracker}.json"  # how far that tracker has got

    def staged(self, incarnation: int, target: Path) -> Path:
        """Where a trainer writes `target`. The controller moves it, so a stale trainer overwrites nothing."""
        if not self.path.is_dir():  # writing would make it again
            raise EndsTheRun(f"the run folder {self.path} was moved or deleted while the run was going on.")
        return self.path / "staging" / str(incarnation) / "-".join(target.relative_to(self.path).parts)

    def promote(self, incarnation: int, target: Path) -> None:
        """Move what a trainer has staged to `target`. A second call does nothing."""
        if (staged := self.staged(incarnation, target)).exists():
            move_into_place(staged, target)

    def numbered(self, kind: Kind) -> dict[int, Path]:
        paths = [path for path in (self.path / kind).glob("*") if _NUMBERED.fullmatch(path.name)]
        return dict(sorted((int(path.stem), path) for path in paths))

    def prune(self, kind: Kind, below: int, keep: Collection[int] = ()) -> None:
        for path in list((self.path / kind).glob("*")):
            found = _NUMBERED.fullmatch(leftover_of(path) or path.name)
            if found and int(found[1]) < below and (int(found[1]) not in keep or leftover_of(path)):
                remove(path)

    def holds_a_run(self) -> bool:
        return self.run_info.is_file()

    def has_parts_of_a_run(self) -> bool:
        """Whether a run was here, even if it has lost a file or two."""
        parts = (self.ledger, self.history, self.status, self.metrics, self.lock.path)
        return self.holds_a_run() or sum(path.is_file() for path in parts) >= 3

    def require_a_known_format(self) -> None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            require_format(json.loads(self.run_info.read_bytes())["format"], FORMAT, self.run_info)

    def info(self) -> RunInfo:
        self.require_a_known_format()
        try:
            return RunInfo.model_validate_json(self.run_info.read_bytes())
        except ValueError:
            raise UserError(
                f"{self.run_info}: damaged, or not written by areal-bus. {repair_advice(self.path)}"
            ) from None

    def write_info(self, info: RunInfo) -> None:
        write_atomically(self.run_info, info.as_text())

    def require_room_for_a_run(self) -> None:
        """A run deletes and replaces files by name, so it must not start where those names are taken."""
        ours = (self.final, self.metrics, self.evals, self.activity, self.ledger, self.config, self.status)
        folders = [self.path / kind for kind in get_args(Kind)]
        if (shared := self.path / "evaluations").is_dir() and not any(
            path.is_file() or self.evaluation_files(step)
            for step, path in self.numbered("evaluations").items()
        ):
            folders.remove(shared)
        for path in (*ours, self.data_reading, self.history, *folders):
            if path.exists():
                raise UserError(f"{self.path} holds {path.name} but no run. Set output to a new folder.")

    def create(self) -> None:
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"output {self.path}: cannot make the folder: {error.strerror}.") from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held by the controller for as long as it lives."""
        self.create()
        with self.lock.held():
            yield

    def require_no_controller(self) -> None:
        self.lock.require_free()

    def has_controller(self) -> bool:
        return self.lock.is_held()


def require_format(found: int, known: int, path: Path) -> None:
    if found > known:
        raise UserError(
            f"{path} has format {found}, and this areal-bus reads up to {known}. Upgrade it. If no later "
            "release wrote that file, it is damaged: move it away, and use `areal-bus repair` on the run."
        )

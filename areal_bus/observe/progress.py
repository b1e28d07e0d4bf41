"""What `train` shows: a line for each step and evaluation, a live line on a terminal, and the result."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

from rich import progress as bars

from areal_bus.events import Status
from areal_bus.observe.terminal import console
from areal_bus.observe.text import duration, one_line, printable
from areal_bus.schedule.evaluation import first_comparable
from areal_bus.schedule.symptoms import COUNTDOWN
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import Follower, stored_rows

_RECENT_STEPS = 10  # over which the speed is averaged
_LONG_WAIT_S = 60.0


class Progress:
    def __init__(self, folder: RunFolder, steps: int) -> None:
        self._steps = steps
        self._metrics, self._evals = Follower(folder.metrics), Follower(folder.evals)
        for earlier in (self._metrics, self._evals):
            earlier.read()
        self._warned: set[str] = set()
        self._changes: int | None = None  # of the split, that have been shown or came before
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_STEPS + 1)
        self._console = console(stderr=True)
        self._printed_at = time.monotonic()
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.BarColumn(20),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
        )
        self._task = self._bar.add_task("starting", total=steps)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, line: str) -> None:
        self._printed_at = time.monotonic()
        self._console.print(printable(line), soft_wrap=True)

    def update(self, status: Status) -> None:
        self.catch_up()
        doing = f"waiting for {status.waiting_for}" if status.waiting_for else status.state
        self._bar.update(self._task, completed=status.version, description=one_line(doing))
        # Those count seconds, so each would be new, and the "waiting for" line has them.
        lasting = {warning for warning in status.warnings if COUNTDOWN not in warning}
        for warning in sorted(lasting - self._warned):
            self._warned.add(warning)
            self.say(f"warning: {warning}")
        changes = status.split.changes if status.split else []
        for change in changes[len(changes) if self._changes is None else self._changes :]:
            self.say(f"changing the split {change.describe()}")
        self._changes = len(changes)
        if not self._console.is_terminal and time.monotonic() - self._printed_at > _LONG_WAIT_S:
            self.say(doing)

    def catch_up(self) -> None:
        for row in self._metrics.read():
            self._recent.append(row)
            self.say(self._step_line(row))
        for row in self._evals.read():
            name = one_line(row["set"])
            self.say(f"{name} at step {row['step']}: {_figures(row)}{_caveats(row)}")

    def _step_line(self, row: dict[str, Any]) -> str:
        first, *since = self._recent
        if since:
            seconds, counted = row["elapsed_s"] - first["elapsed_s"], since
        else:
            seconds, counted = row["wait_s"] + row["train_s"] + row["publish_s"], [row]
        seconds = max(seconds, 1e-3)
        rate = sum(step["response_tokens"] for step in counted) / seconds
        # The first step's time is mostly start-up.
        left = duration((self._steps - row["step"]) * seconds / len(counted)) if since else "?"
        problems = {"grading errors": row["grading_errors"], "updates skipped": row["skipped_updates"]} | {
            f"groups {fate}": count for fate, count in row["dropped"].items()
        }
        figures = {"reward": row["reward_mean"], "teacher KL": row.get("teacher_kl")}
        if all(value is None for value in figures.values()):
            figures = {"loss": row.get("loss")}
        learning = "".join(f"{name} {value:.3f}  " for name, value in figures.items() if value is not None)
        return (
            f"step {row['step']:>{len(str(self._steps))}}/{self._steps}  {learning}"
            f"{rate:.0f} tokens/s  lag {row['staleness_max']}  {left} left"
        ) + "".join(f"  {count} {name}" for name, count in problems.items() if count)


def result_lines(folder: RunFolder) -> Iterator[str]:
    by_set: dict[str, list[dict[str, Any]]] = {}
    for row in stored_rows(folder.evals):
        by_set.setdefault(row["set"], []).append(row)
    for name, rows in by_set.items():
        first, last = first_comparable(rows), rows[-1]
        when = "before" if first["step"] == 0 else f"at step {first['step']}"
        figure, shown = ("loss", _loss) if _has_only_a_loss(last) else ("accuracy", _accuracy)
        before = "" if first is last else f"{shown(first)} {when}, "
        after = f"{shown(last)} after {last['step']} steps"
        tasks = last["loss_tasks" if figure == "loss" else "tasks"]
        yield f"{one_line(name)}: {figure} {before}{after}, on {tasks} held-out tasks"
    yield f"The model is in {one_line(str(folder.final))}"


def _figures(row: dict[str, Any]) -> str:
    """An evaluation's accuracy, a supervised run's loss, and each of several rewards."""
    parts = [] if _has_only_a_loss(row) else [f"accuracy {_accuracy(row)}"]
    if row.get("loss") is not None:
        parts.append(f"loss {_loss(row)}")
    for name, value in row.items():
        if name.startswith("reward/") and name.count("/") == 1 and value is not None:
            parts.append(f"{one_line(name.removeprefix('reward/'))} {value:.3f}")
    return ", ".join(parts)


def _has_only_a_loss(row: dict[str, Any]) -> bool:
    return row["accuracy"] is None and row.get("loss") is not None


def _loss(row: dict[str, Any]) -> str:
    return "unknown" if row.get("loss") is None else f"{row['loss']:.3f}"


def _accuracy(row: dict[str, Any]) -> str:
    if row["accuracy"] is None:
        return "unknown"
    return f"{row['accuracy']:.3f}" + ("" if row["stderr"] is None else f" ± {row['stderr']:.3f}")


def _caveats(row: dict[str, Any]) -> str:
    passing = f", pass@{row['k']} {row['pass_at_k']:.3f}" if row["k"] > 1 and row["tasks"] else ""
    counts = {"tasks skipped": row["skipped_tasks"], "grading errors": row["grading_errors"]}
    return passing + "".join(f", {count} {name}" for name, count in counts.items() if count)

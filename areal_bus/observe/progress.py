"""What `train` shows: a line for each step and evaluation, a live line on a terminal, and the result."""

import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from rich import progress as bars
from rich.console import Console

from areal_bus.bus.events import Status
from areal_bus.store.folder import RunFolder

_RECENT_STEPS = 10  # that the rate is taken over
_LONG_WAIT_S = 60.0


class _NewRows:
    """The rows that a JSON Lines file gains from now on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def read(self) -> list[dict[str, Any]]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        rows = []
        for line in lines:
            with suppress(ValueError):  # the controller rewrites a file that a crash left torn
                rows.append(json.loads(line))
        return rows


class Progress:
    def __init__(self, folder: RunFolder, steps: int) -> None:
        self._steps = steps
        self._metrics, self._evals = _NewRows(folder.metrics), _NewRows(folder.evals)
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_STEPS + 1)
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._spoke_at = time.monotonic()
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
        self._spoke_at = time.monotonic()
        self._console.print(line, soft_wrap=True)

    def update(self, status: Status) -> None:
        self.catch_up()
        doing = f"waiting for {status.waiting_for}" if status.waiting_for else status.state
        self._bar.update(self._task, completed=status.version, description=doing)
        if not self._console.is_terminal and time.monotonic() - self._spoke_at > _LONG_WAIT_S:
            self.say(doing)

    def catch_up(self) -> None:
        for row in self._metrics.read():
            self._recent.append(row)
            self.say(self._step_line(row))
        for row in self._evals.read():
            self.say(f"{row['set']} at step {row['step']}: accuracy {_accuracy(row)}{_caveats(row)}")

    def _step_line(self, row: dict[str, Any]) -> str:
        first, *since = self._recent
        if since:
            seconds, counted = row["elapsed_s"] - first["elapsed_s"], since
        else:
            seconds, counted = row["wait_s"] + row["train_s"] + row["publish_s"], [row]
        seconds = max(seconds, 1e-3)
        rate = sum(each["response_tokens"] for each in counted) / seconds
        minutes, rest = divmod(round((self._steps - row["step"]) * seconds / len(counted)), 60)
        left = f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
        left = left if since else "?"  # the first step's time is mostly start-up
        troubles = {"grading errors": row["grading_errors"], "updates skipped": row["skipped_updates"]} | {
            f"groups {fate}": count for fate, count in row["dropped"].items()
        }
        return (
            f"step {row['step']:>{len(str(self._steps))}}/{self._steps}  reward {row['reward_mean']:.3f}  "
            f"{rate:.0f} tokens/s  lag {row['staleness_max']}  {left} left"
        ) + "".join(f"  {count} {name}" for name, count in troubles.items() if count)


def result_lines(folder: RunFolder) -> Iterator[str]:
    by_set: dict[str, list[dict[str, Any]]] = {}
    for row in map(json.loads, folder.evals.read_text().splitlines()):
        by_set.setdefault(row["set"], []).append(row)
    for name, rows in by_set.items():
        last = rows[-1]
        first = next(row for row in rows if row["setup"] == last["setup"])
        when = "before" if first["step"] == 0 else f"at step {first['step']}"
        before = "" if first is last else f"{_accuracy(first)} {when}, "
        after = f"{_accuracy(last)} after {last['step']} steps"
        yield f"{name}: accuracy {before}{after}, on {last['tasks']} held-out tasks"
    yield f"The model is in {folder.final}"


def _accuracy(row: dict[str, Any]) -> str:
    if row["accuracy"] is None:
        return "unknown"
    return f"{row['accuracy']:.3f}" + ("" if row["stderr"] is None else f" ± {row['stderr']:.3f}")


def _caveats(row: dict[str, Any]) -> str:
    passing = f", pass@{row['k']} {row['pass_at_k']:.3f}" if row["k"] > 1 and row["tasks"] else ""
    counts = {"tasks skipped": row["skipped_tasks"], "grading errors": row["grading_errors"]}
    return passing + "".join(f", {count} {name}" for name, count in counts.items() if count)

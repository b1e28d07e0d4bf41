"""Evaluations in progress, and their figures."""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from areal_bus.records import Answer

FULL_MARKS = 1.0  # the reward at which an answer counts for pass@k


class EvalTask(NamedTuple):
    version: int
    set: str
    row: int
    attempt: int = 0

    @property
    def lease(self) -> str:
        return f"e{self.version}.{self.set}.{self.row}.{self.attempt}"


@dataclass
class _OpenSet:
    unassigned: deque[EvalTask]
    rewards: dict[int, Sequence[float | None]] = field(default_factory=dict)  # by row
    figures: dict[int, list[dict[str, float]]] = field(default_factory=dict)  # by row, for each answer
    losses: dict[int, tuple[float, int]] = field(default_factory=dict)  # by row: the sum, and its tokens


class Evaluations:
    """The oldest open evaluation goes first. Generators stay on its version until it is complete."""

    def __init__(self, sets: Mapping[str, Sized], samples: int) -> None:
        self._rows = {name: len(tasks) for name, tasks in sets.items()}
        # A row that repeats another is generated like any other, and counts as more samples of that task.
        self._repeats: dict[str, Mapping[int, int]] = {
            name: getattr(tasks, "repeats", {}) for name, tasks in sets.items()
        }
        self.samples = samples
        self._open: dict[tuple[int, str], _OpenSet] = {}

    @property
    def version(self) -> int | None:
        return min(self._open)[0] if self._open else None

    @property
    def open_versions(self) -> set[int]:
        return {version for version, _ in self._open}

    def open(self, sets: Iterable[tuple[int, str]]) -> None:
        for version, name in sets:
            eval_tasks = deque(EvalTask(version, name, row) for row in range(self._rows[name]))
            self._open[version, name] = _OpenSet(eval_tasks)

    def unassigned(self) -> deque[EvalTask]:
        """A queue to take tasks from; empty when all of the current version's are handed out."""
        current = self.version
        queues = (progress.unassigned for (version, _), progress in self._open.items() if version == current)
        return next(filter(None, queues), deque())

    def retry(self, eval_task: EvalTask) -> None:
        again = eval_task._replace(attempt=eval_task.attempt + 1)
        self._open[eval_task.version, eval_task.set].unassigned.append(again)

    def record_answers(self, eval_task: EvalTask, answers: Sequence[Answer]) -> dict[str, Any] | None:
        """As `record`, and the line also has the mean of each reward and of each figure."""
        progress = self._open[eval_task.version, eval_task.set]
        if answers and answers[0].ungraded and "loss" in answers[0].logged:  # the row's own replies
            progress.losses[eval_task.row] = (
                -float(answers[0].logprobs.sum()),
                answers[0].sampled_versions.size,
            )
        answers = [answer for answer in answers if not answer.ungraded]
        progress.figures[eval_task.row] = [
            {"reward_mean": answer.reward} | {f"reward/{name}": x for name, x in answer.figures.items()}
            for answer in answers
            if answer.reward is not None
        ]
        return self.record(eval_task, [answer.score for answer in answers])

    def record(self, eval_task: EvalTask, rewards: Sequence[float | None]) -> dict[str, Any] | None:
        """The set's line for eval.jsonl, if this was its last task."""
        key = eval_task.version, eval_task.set
        self._open[key].rewards[eval_task.row] = rewards
        if len(self._open[key].rewards) < self._rows[eval_task.set]:
            return None
        by_task: dict[int, list[float | None]] = {}
        figures: defaultdict[int, list[dict[str, float]]] = defaultdict(list)
        rows: Counter[int] = Counter()
        finished, repeats = self._open.pop(key), self._repeats[eval_task.set]
        for row, row_rewards in sorted(finished.rewards.items()):
            task = repeats.get(row, row)
            by_task.setdefault(task, []).extend(row_rewards)
            figures[task] += finished.figures.get(row, [])
            rows[task] += 1
        k = self.samples * min(rows.values())
        line: dict[str, Any] = {
            "step": eval_task.version,
            "set": eval_task.set,
            **score(list(by_task.values()), k),
            "k": k,
        }
        if finished.losses:
            total, tokens = map(sum, zip(*finished.losses.values(), strict=True))
            scored = {repeats.get(row, row) for row in finished.losses}
            line |= {"loss": total / tokens, "loss_tasks": len(scored)}
            line["skipped_tasks"] -= sum(not by_task[task] for task in scored)
        return line | _means(map(_means, figures.values()))

    def tasks_left(self) -> int:
        current = self.version
        return sum(
            self._rows[name] - len(progress.rewards)
            for (version, name), progress in self._open.items()
            if version == current
        )


def score(
    rewards_by_task: Sequence[Sequence[float | None]], k: int | None = None
) -> dict[str, float | int | None]:
    """avg@k and pass@k. Errors are taken over tasks, because one task's answers are not independent."""
    graded = [[reward for reward in rewards if reward is not None] for rewards in rewards_by_task]
    means = [statistics.fmean(rewards) for rewards in graded if rewards]
    passes = [_pass_at(k or len(rewards), rewards) for rewards in graded if rewards]
    return {
        "accuracy": statistics.fmean(means) if means else None,
        "stderr": _standard_error(means),
        "pass_at_k": statistics.fmean(passes) if passes else None,
        "pass_at_k_stderr": _standard_error(passes),
        "tasks": len(means),
        "skipped_tasks": len(graded) - len(means),
        "grading_errors": sum(reward is None for rewards in rewards_by_task for reward in rewards),
    }


def _means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each name's mean, over the rows that have it."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: statistics.fmean(found) for name, found in values.items()}


def _pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these answers, drawn at random, hold a right one."""
    drawn, wrong = min(k, len(rewards)), sum(reward < FULL_MARKS for reward in rewards)
    return 1 - math.comb(wrong, drawn) / math.comb(len(rewards), drawn)


def _standard_error(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def first_comparable(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of one set's rows, the earliest that was measured as the last one was."""
    return next(row for row in rows if row["setup"] == rows[-1]["setup"])

"""One held-out task's answers, in a run's first evaluation and in its last."""

import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from areal_bus.observe.report.runs import Run
from areal_bus.observe.report.samples import ShownAnswer
from areal_bus.records import Group
from areal_bus.store.evaluations import EvaluatedGroup, StoredEvaluation, read_evaluation, stored_evaluations

_ANSWERS_SHOWN = 4  # of each evaluation's `eval.samples`


class Change(NamedTuple):
    set: str
    before: list[ShownAnswer]
    after: list[ShownAnswer]
    # So that the reader can tell how typical this task is:
    graded: int
    rose: int
    fell: int


def before_and_after(run: Run) -> Iterator[Change]:
    """For each set, the first task whose score changed either way. The most improved one would flatter."""
    stored = stored_evaluations(run.folder)
    for name in dict.fromkeys(evaluation.set for evaluation in stored):
        own = [evaluation for evaluation in stored if evaluation.set == name]
        first = next(found for found in own if found.result["setup"] == own[-1].result["setup"])
        with suppress(FileNotFoundError):  # a live run prunes as we read
            if first.step < own[-1].step and (change := _change(run, first, own[-1])):
                yield change


def _change(run: Run, first: StoredEvaluation, last: StoredEvaluation) -> Change | None:
    directions: Counter[int] = Counter()
    chosen: dict[bool, tuple[EvaluatedGroup, EvaluatedGroup]] = {}  # by whether its score changed
    for before, after in zip(read_evaluation(first.path), read_evaluation(last.path), strict=True):
        old, new, direction = _score(before.group), _score(after.group), 0
        if old is not None and new is not None:
            direction = (new > old) - (new < old)
            directions[direction] += 1
        if before.group.answers and after.group.answers:
            chosen.setdefault(direction != 0, (before, after))
    if not chosen:
        return None
    before, after = chosen[max(chosen)]
    shown = _shown(run, first.step, before), _shown(run, last.step, after)
    return Change(last.set, *shown, directions.total(), directions[1], directions[-1])


def _score(group: Group) -> float | None:
    scores = [answer.score for answer in group.answers if answer.score is not None]
    return statistics.mean(scores) if scores else None


def _shown(run: Run, step: int, task: EvaluatedGroup) -> list[ShownAnswer]:
    answers = task.group.answers[:_ANSWERS_SHOWN]
    return [ShownAnswer.of(step, task.row, task.group, answer, run.vocabulary) for answer in answers]

"""The tables of answers that trackers get."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from areal_bus.bus.summaries import abridged
from areal_bus.observe.rollouts import text_fields
from areal_bus.observe.speakers import Vocabulary
from areal_bus.observe.text import printable
from areal_bus.observe.vocabularies import find_vocabulary
from areal_bus.records import Group
from areal_bus.store.evaluations import evaluation_path, read_evaluation
from areal_bus.store.folder import RunFolder
from areal_bus.store.rollouts import read_rollouts

_TASKS = 16  # in a table
_EVERY = 10  # training steps


class SampleRow(NamedTuple):
    step: int
    row: int
    source: str
    prompt: str
    response: str
    reward: float | None
    reason: str


def has_a_table(step: int, eval_set: str | None) -> bool:
    return eval_set is not None or step == 1 or step % _EVERY == 0


class SampleTables:
    def __init__(self, folder: RunFolder, model: str) -> None:
        self._folder, self._model = folder, model

    def table(self, step: int, eval_set: str | None) -> list[SampleRow]:
        """The first answer to each of the first tasks, so that a set's tables all show the same tasks."""
        groups = ((row, group) for row, group in self._groups(step, eval_set) if group.answers)
        try:
            first = list(islice(groups, _TASKS))
        except FileNotFoundError:  # pruned, or from a release that did not keep evaluations' answers
            return []
        return [self._row(step, row, group) for row, group in first]

    def _groups(self, step: int, eval_set: str | None) -> Iterator[tuple[int, Group]]:
        if eval_set is not None:
            tasks = read_evaluation(evaluation_path(self._folder, step, eval_set))
            yield from ((task.row, task.group) for task in tasks)
        else:
            rollouts = read_rollouts(self._folder.rollouts(step))
            yield from ((rollout.row, rollout.group) for rollout in rollouts if rollout.fate == "trained")

    def _row(self, step: int, row: int, group: Group) -> SampleRow:
        answer = group.answers[0]
        text = text_fields(group, answer, self._vocabulary)
        reason = f"error: {answer.error}" if answer.error else answer.reason or ""
        source, prompt, response, reason = (
            printable(abridged(cell)) for cell in (group.source, text["prompt"], text["response"], reason)
        )
        reward = None if answer.ungraded else answer.reward
        return SampleRow(step, row, source, prompt, response, reward, reason)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return find_vocabulary(self._model, self._folder)

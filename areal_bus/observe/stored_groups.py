"""Choosing among the groups that a run has stored, of training or of its evaluations."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

from areal_bus.errors import UserError
from areal_bus.records import Answer, Group
from areal_bus.store.evaluations import EvaluatedGroup, read_evaluation, stored_evaluations
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows
from areal_bus.store.rollouts import read_rollouts

Warn = Callable[[str], object]
_STEPS = re.compile(r"([0-9]{1,18}|first|last)?(?:(-|:|\.\.)([0-9]{1,18}|last)?)?")
_MOST_LISTED = 12


class StoredGroup(NamedTuple):
    step: int  # that trained on it, before which it was dropped, or whose weights were evaluated
    set: str | None  # None in training
    row: int
    epoch: int | None
    lease: str
    fate: str
    group: Group

    @classmethod
    def of_evaluation(cls, step: int, name: str, found: EvaluatedGroup) -> Self:
        return cls(step, name, found.row, None, found.lease, found.discarded or "evaluated", found.group)


@dataclass(frozen=True)
class Selection:
    """An answer is chosen if it passes every filter that is set."""

    evaluation: bool = False
    steps: Sequence[str] = ()  # such as "3", "3-7", "3-" or "last"
    sources: Collection[str] = ()  # or held-out sets
    rows: Collection[int] = ()
    min_reward: float | None = None
    max_reward: float | None = None

    def __post_init__(self) -> None:
        low, high = self.min_reward, self.max_reward
        if any(bound is not None and math.isnan(bound) for bound in (low, high)):
            raise UserError("a bound on the reward must be a number, and nan is not.")
        if low is not None and high is not None and low > high:
            raise UserError(f"no reward is at least {low:g} and at most {high:g}. Swap the two bounds.")

    def narrow(self, group: Group) -> Group | None:
        """With only the answers whose reward is within the bounds, if there are any."""
        if self.min_reward is None and self.max_reward is None:
            return group
        answers = list(filter(self._is_within_bounds, group.answers))
        return group.model_copy(update={"answers": answers}) if answers else None

    def _is_within_bounds(self, answer: Answer) -> bool:
        low = -math.inf if self.min_reward is None else self.min_reward
        high = math.inf if self.max_reward is None else self.max_reward
        return answer.reward is not None and not answer.ungraded and low <= answer.reward <= high


class _File(NamedTuple):
    step: int
    set: str | None
    path: Path

    def groups(self) -> Iterator[StoredGroup]:
        if self.set is not None:
            return map(partial(StoredGroup.of_evaluation, self.step, self.set), read_evaluation(self.path))
        return (
            StoredGroup(
                self.step, None, rollout.row, rollout.epoch, rollout.lease, rollout.fate, rollout.group
            )
            for rollout in read_rollouts(self.path)
        )


def stored_groups(folder: RunFolder, selection: Selection, warn: Warn) -> Iterator[StoredGroup]:
    """Steps that cannot be had are refused at once. `warn` hears why there is less than was asked for."""
    if selection.evaluation:
        files, had = _evaluation_files(folder, selection.sources)
        advice = "keep.evaluations says how many stay, and earlier releases kept none."
    else:
        files = [_File(step, None, path) for step, path in folder.numbered("rollouts").items()]
        had = {row["step"] for row in stored_rows(folder.metrics, ["step"])} if selection.steps else set()
        advice = "keep.rollouts says how many stay, and a branch has none of its parent's."
    kept = sorted({file.step for file in files})
    kind = "evaluation" if selection.evaluation else "training"
    has = f"It has those of {_steps_in_words(kept)}" if kept else "It has none"
    if selection.evaluation and not kept:
        reason = advice if had else "It has finished no evaluation. Those need data.eval."
        raise UserError(f"{folder.path} has no {kind} answers{':' if had else '.'} {reason}")
    finished = had.intersection(kept) or kept  # the newest file may hold only groups that were dropped
    spans = [_span(text.strip(), finished) for steps in selection.steps for text in steps.split(",")]
    for text, span in spans:
        gone = sorted(step for step in had.difference(kept) if step in span)
        lacks = f"{folder.path} does not keep the {kind} answers of {_steps_in_words(gone)}. {has}: {advice}"
        if not any(step in span for step in kept):
            raise UserError(lacks if gone else f"{folder.path} has no {kind} answers of step {text}. {has}.")
        if gone:
            warn(lacks)
    files = [file for file in files if not spans or any(file.step in span for _, span in spans)]
    return _chosen(files, selection, warn)


def _evaluation_files(folder: RunFolder, names: Collection[str]) -> tuple[list[_File], set[int]]:
    """Those that may hold these sets or sources, and the steps at which they were evaluated."""
    results = stored_rows(folder.evals, ("step", "set"))
    if names and {result["set"] for result in results}.issuperset(names):
        results = [result for result in results if result["set"] in names]
    files = [_File(stored.step, stored.set, stored.path) for stored in stored_evaluations(folder, results)]
    return files, {result["step"] for result in results}


def _span(text: str, kept: Collection[int]) -> tuple[str, range]:
    if not (found := _STEPS.fullmatch(text)) or not found[1]:
        raise UserError(f"{text!r} names no steps. Give one, a range such as 3-7 or 3-, `first` or `last`.")
    named = {"first": min(kept, default=0), "last": max(kept, default=0), None: 10**18}
    ends = found[1], found[3] if found[2] else found[1]
    low, high = (named[end] if end in named else int(end) for end in ends)
    if low > high and all(map(str.isdigit, ends)):
        raise UserError(f"the steps {text} end before they begin. Write {high}-{low}.")
    return text, range(low, high + 1)


def _chosen(files: list[_File], selection: Selection, warn: Warn) -> Iterator[StoredGroup]:
    names, read, chosen = set[str](), 0, 0
    for stored in _groups_in(files, warn):
        own_names = set(filter(None, (stored.set, stored.group.source)))
        names |= own_names
        read += len(stored.group.answers)
        if selection.sources and own_names.isdisjoint(selection.sources):
            continue
        if (not selection.rows or stored.row in selection.rows) and (group := selection.narrow(stored.group)):
            chosen += 1
            yield stored._replace(group=group)
    if files and (unknown := set(selection.sources) - names):
        known = f"They are from {_quoted(names)}." if names else "They are not from a mix of sources."
        where = _steps_in_words(sorted({file.step for file in files}))
        hint = "" if selection.evaluation else " For a held-out set, add --eval."
        raise UserError(f"no answer of {where} is from {_quoted(unknown)}. {known}{hint}")
    if not chosen:
        warn(f"none of {read:,} answers passed the filters" if read else "the run has stored no answers yet")


def _groups_in(files: list[_File], warn: Warn) -> Iterator[StoredGroup]:
    for file in files:
        try:
            yield from file.groups()
        except FileNotFoundError:
            warn(f"the run deleted {file.path} before it was read")


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))


def _steps_in_words(steps: Sequence[int]) -> str:
    """For example, "steps 0, 5-8"."""
    runs = [[step for _, step in run] for _, run in groupby(enumerate(steps), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    if len(words) > _MOST_LISTED:
        words[3:-3] = ["..."]
    return f"{'step' if len(steps) == 1 else 'steps'} {', '.join(words)}"

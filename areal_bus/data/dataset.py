"""From rows to tasks."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, Protocol

import xxhash

from areal_bus import users_code
from areal_bus.config.reward_names import built_in_graders
from areal_bus.config.schema import Config, DataConfig
from areal_bus.data.columns import plain_name, quoted
from areal_bus.data.demonstrations import parse_demonstration, without_replies
from areal_bus.data.image_library import ImageLibrary
from areal_bus.data.image_places import (
    digests_in,
    has_a_placeholder,
    image_columns,
    marked,
    named_only_elsewhere,
    require_shown,
    with_images,
)
from areal_bus.data.image_rows import ImageTaker
from areal_bus.data.layouts import Reading, parse_bare_prompt, parse_played_row, parse_row, statement
from areal_bus.data.own_scoring import ENVIRONMENT, GYM, environment_of, require_prompt_settings_to_apply
from areal_bus.data.parts import media_items, users_columns
from areal_bus.data.prompts import TOOL_TEMPLATE
from areal_bus.data.quick_check import quick_check
from areal_bus.data.readings import READING, EarlierRun, changes_since
from areal_bus.data.references import BadRow
from areal_bus.data.remarks import Remarks
from areal_bus.data.repeats import find_repeats
from areal_bus.data.rows import Row, all_rows, refusal
from areal_bus.data.targets import choice_ways
from areal_bus.data.unshown_images import unshown_image_notes
from areal_bus.data.views import as_shown, columns_json, with_labels
from areal_bus.errors import UserError
from areal_bus.images import Image
from areal_bus.records import Task


class TaskSource(Protocol):
    """All that a run needs of its data. For a new source of rows, see sources/__init__.py."""

    fingerprint: str  # equal for the same rows in the same order, so that a run can be resumed
    source: str  # the `source` of all its tasks, or "" if they have none or several
    has_code: bool  # whether any task is graded in the sandbox
    rows_with_images: int
    row_numbers: Sequence[int]  # of each task, counted from 0 over all the files
    left_out: list[int]  # the numbers of the other rows
    repeats: dict[int, int]  # in an evaluation set, the tasks that repeat an earlier one, with that one
    task_count: int  # without those
    is_plain: bool  # whether every row is one task, with nothing added to it or mended
    unread_columns: list[str]  # by anything built in. A user's own reward or workflow may read them.
    notes: list[str]  # what the user should know of how it was read

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Task: ...
    def statement(self, index: int) -> Any: ...
    def image(self, digest: str) -> Image | None: ...  # it reads the disk, in any thread


class DataSet:
    """A `TaskSource` made of rows. All are checked at once, and each becomes a task when asked for."""

    def __init__(
        self,
        sources: str | Sequence[str] | Mapping[str, Any],
        config: Config,
        held_out: bool = False,
        earlier: EarlierRun | None = None,
        source: str = "",
        reads_images: Callable[[], bool] = lambda: True,
    ) -> None:
        """For a named `source`, `config` is that source's. `config.data.train` will do unless it is a mix."""
        if isinstance(sources, Mapping):
            raise UserError(f"this reads one data set, not a mix. Choose one of {', '.join(sources)}.")
        self.source, self._reads_images = source, cache(reads_images)
        self._is_supervised, self._held_out = config.algorithm.resolved.is_supervised, held_out
        self._takes_bare_prompts = not held_out and _needs_no_reward(config)
        self.name = sources if isinstance(sources, str) else ", ".join(sources)
        self.has_code = self._has_played_rows = False
        self.left_out: list[int] = []
        self._settings, self._graders = _settings(config), built_in_graders(config.reward)
        self._earlier, self._workflow = earlier, config.rollout.workflow
        self._earlier_settings = _settings(earlier.config) if earlier else self._settings
        self._rows: list[str] = []
        self._file_remarks, self._remarks, self._faults = Remarks(), Remarks(), Remarks()
        self._fits: dict[int, Counter[str]] = {}  # for a row with choices, its file's count of `choice_ways`
        self._first_rows: dict[tuple[str, ...], int] = {}  # with each order of chat roles
        self._columns: dict[str, bool] = {}  # and whether each is read
        self._first_values: dict[str, Any] = {}  # of each column
        self._images, self.rows_with_images = ImageLibrary(config.images.max_mb), 0
        take = ImageTaker(config, self._images, self._reads_images).without_images
        self._load(
            all_rows(sources, config.data, held_out, self._file_remarks, READING, self._workflow, take)
        )
        self.left_out.sort()
        self.row_numbers = usable_rows(len(self._rows), self.left_out)
        if not self._rows:
            raise UserError(" ".join([f"{self.name}: has no rows.", *self._file_remarks.lines()]))
        if not self.row_numbers:
            raise UserError(f"{self.name}: none of its rows can be used. {self._faults.lines()[0]}")
        if (key := config.data.image_key) and not self.rows_with_images:
            raise UserError(
                f'{self.name}: data.image_key is "{key}", and no row has an image there. The columns are '
                f"{quoted(self._columns)}. In a mix, set image_key only for the sources that have images."
            )
        self.fingerprint = fingerprint(self._rows)
        self.first_by_roles = {roles: self.row_numbers.index(row) for roles, row in self._first_rows.items()}
        self.repeats = find_repeats(map(self._reading, range(len(self))), config) if held_out else {}
        self.task_count = len(self) - len(self.repeats)
        self.is_plain = not (self._remarks.total() or self.left_out or self.repeats)
        self.unread_columns = [name for name, is_read in self._columns.items() if not is_read]
        self.notes = self._notes(config)

    def _load(self, rows: Iterator[Row]) -> None:
        is_valid, checked_columns = None, None
        fits: defaultdict[str, Counter[str]] = defaultdict(Counter)
        with_choices = []  # these wait, because the whole file shows how its references name a choice
        for number, row in enumerate(rows):
            self._rows.append(row.as_json)
            if is_valid and not row.has_images and is_valid(row.columns):
                continue
            if ways := choice_ways(row.columns, self._settings):
                fits[row.origin].update(ways)
                self._fits[number] = fits[row.origin]
                with_choices.append((number, row))
            elif self._check(number, row) and checked_columns != tuple(row.columns):
                checked_columns, is_valid = tuple(row.columns), quick_check(row.columns, self._settings)
        for counts in fits.values():
            if self._earlier and counts["text"] == max(counts.values()):
                counts["text"] += 1  # a tie goes to the way in which that run has been reading them
        for number, row in with_choices:
            self._check(number, row)

    def _check(self, number: int, row: Row) -> bool:
        """Whether the row can be used and is a plain one, so that others like it may pass at a glance."""
        try:
            if row.fault:
                raise BadRow(row.fault)
            require_prompt_settings_to_apply(row.columns, self._settings)
            reading = self._parse(number, row.columns)
            if row.has_images:
                require_shown(reading.prompt, reading.prompt_key, self._images)
        except BadRow as error:
            if self._settings.bad_rows == "refuse" and not self._was_accepted(number, row):
                raise refusal(f"{row.place}: {error}") from None
            self.left_out.append(number)
            self._faults.add(f"left out: {error}", row.place)
            return False
        self.has_code |= bool(reading.tests) or reading.scored_by == GYM
        self.rows_with_images += row.has_images
        self._has_played_rows |= reading.scored_by == ENVIRONMENT
        self._columns |= {name: self._columns.get(name) or name in reading.columns for name in row.columns}
        self._first_values = row.columns | self._first_values
        if isinstance(reading.prompt.content, list):
            self._first_rows.setdefault(tuple(message["role"] for message in reading.prompt.content), number)
        remarks = reading.remarks
        if self._earlier and self._graders:
            since = self._earlier.reading
            remarks += changes_since(since, row.columns, reading.prompt_key, reading.answer, reading.tests)
        for remark in remarks:
            self._remarks.add(remark, row.place)
        return not (reading.tests or reading.scored_by or self._is_supervised or row.has_images)

    def _parse(self, number: int, row: dict[str, Any]) -> Reading:
        reading = self._parse_text(number, row)
        keys = image_columns(tuple(row), self._settings.image_key)
        if columns := {key: markers for key in keys if (markers := marked(row[key], self._images))}:
            for key in named_only_elsewhere(columns, row, reading.prompt):
                del columns[key]
            prompt = with_images(reading.prompt, columns)
            return reading._replace(prompt=prompt, columns=reading.columns | columns.keys())
        is_empty = keys and not any(media_items(row[key]) for key in keys)
        if is_empty and has_a_placeholder(reading.prompt) and self._reads_images():
            raise BadRow(f"its text has a placeholder for an image, and {quoted(keys)} holds none.")
        return reading

    def _parse_text(self, number: int, row: dict[str, Any]) -> Reading:
        """A column called "environment" is an ordinary one, unless the row is usable only by playing it."""
        if self._is_supervised and (environment_of(row) is None or not self._held_out):
            return parse_demonstration(
                row, self._settings, self._graders, self._fits.get(number), self._held_out
            )
        try:
            return parse_row(row, self._settings, self._graders, self._fits.get(number))
        except BadRow:
            if environment_of(row) is not None and self._workflow_has_tasks:
                return parse_played_row(row, self._settings)
            if self._takes_bare_prompts and (reading := parse_bare_prompt(row, self._settings)):
                return reading
            raise

    @cached_property
    def _workflow_has_tasks(self) -> bool:
        spec = self._workflow
        return users_code.is_users(spec) and hasattr(users_code.load(spec, "rollout.workflow"), "tasks")

    def _was_accepted(self, number: int, row: Row) -> bool:
        """True if the earlier run's own settings refuse the row too: then only our reading has changed."""
        if not self._earlier or self._is_supervised:
            return False
        graders = built_in_graders(self._earlier.config.reward)
        try:
            parse_row(row.columns, self._earlier_settings, graders, self._fits.get(number))
        except BadRow:
            return True
        return False

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, index: int) -> Task:
        reading = self._reading(index)
        columns = columns_json(reading.row, reading.answer)
        return Task(
            row=index,
            prompt_json=reading.prompt.as_json(),
            columns_json=columns,
            source=self.source,
            ungraded=reading.ungraded,
            images=digests_in(reading.prompt, self._images) if self._images else [],
        )

    def image(self, digest: str) -> Image | None:
        return self._images.read(digest) if digest in self._images else None

    def statement(self, index: int) -> Any:
        """The question as its row gives it, which is much quicker to get than the task."""
        if self._has_played_rows:  # whose prompts may all be the same
            return json.dumps(self._reading(index).row)
        row = json.loads(self._rows[self.row_numbers[index]], strict=False)
        row = without_replies(row, self._settings) if self._is_supervised else row
        return statement(row, self._settings, self._reading(index).tests if self.has_code else None)[1]

    def _reading(self, index: int) -> Reading:
        number = self.row_numbers[index]
        return self._parse(number, json.loads(self._rows[number], strict=False))

    def _notes(self, config: Config) -> list[str]:
        notes = [*self._file_remarks.lines(), *self._remarks.lines()]
        kept_back = users_columns(config).difference(map(plain_name, config.data.not_in_prompt))
        if names := [name for name in self.unread_columns if plain_name(name) in kept_back]:
            notes += [
                f"{self.name}: your own code reads {quoted(names)}, so that is not added to the prompt. If "
                "the model needs it, name it in data.prompt_template."
            ]
        if not self.rows_with_images:
            unshown = unshown_image_notes(
                self._first_values, self.unread_columns, config.data.not_in_prompt, self._reads_images
            )
            notes += [f"{self.name}: {note}" for note in unshown]
        if self.left_out:
            why = "data.bad_rows is skip" if self._settings.bad_rows == "skip" else "they are now refused"
            count = f"{len(self.left_out)} of {len(self._rows)}"
            notes += [f"{self.name}: {count} rows are skipped, because {why}.", *self._faults.lines()]
        if self.repeats:
            notes += [
                f"{self.name}: equal rows are one task, so {len(self)} rows are {self.task_count} tasks."
            ]
        return notes

    def as_understood(self) -> Iterator[dict[str, Any]]:
        for index in range(len(self)):
            shown = as_shown(self._reading(index), bool(self._graders))
            yield with_labels(shown) if self._images else shown


def fingerprint(rows: Iterable[str]) -> str:
    """Of the rows as given, so that a change in what they mean does not alter it."""
    hasher = xxhash.xxh3_128()
    for text in rows:
        hasher.update(text.encode("utf-8", "replace"))
    return hasher.hexdigest()


def usable_rows(count: int, left_out: Sequence[int]) -> Sequence[int]:
    return sorted(set(range(count)).difference(left_out)) if left_out else range(count)


def _needs_no_reward(config: Config) -> bool:
    """In plain distillation the reward is only reported, so a row needs no reference."""
    is_plain_distillation = bool(config.teacher.model) and not config.algorithm.resolved.reward_weight
    return is_plain_distillation and config.reward.function == "auto" and not config.data.answer_key


def _settings(config: Config) -> DataConfig:
    update: dict[str, Any] = {"not_in_prompt": [*config.data.not_in_prompt, *users_columns(config)]}
    has_instructions = config.data.system_prompt or config.data.prompt_template
    if config.rollout.workflow == "python_tool" and not has_instructions:
        update["prompt_template"] = TOOL_TEMPLATE
    return config.data.model_copy(update=update)

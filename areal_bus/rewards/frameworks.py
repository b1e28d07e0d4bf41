"""Calling a user's reward as the framework that it was written for calls it."""

import inspect
import json
import os
import socket
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from areal_bus.config.command import SCRATCH_COLUMN
from areal_bus.config.schema import Config
from areal_bus.data.columns import OTHER_PROMPT_KEYS, PROMPT_KEYS, lookup, quoted, structured, value_of
from areal_bus.data.messages import as_messages
from areal_bus.data.prompts import split_prefill
from areal_bus.data.references import BadRow
from areal_bus.events import Details, Mark
from areal_bus.records import Progress
from areal_bus.rewards.marks import BadResult, as_scores, mark_of
from areal_bus.rewards.outside import outside_the_loop
from areal_bus.rewards.signatures import TAKE_A_GROUP, Framework, Signature

_GROUND_TRUTH_KEYS = "reward_model.ground_truth", "answer"
_WANTS_MESSAGES = (
    "As in TRL, completions are text where the row's prompt is text. For messages, store the prompts as "
    "chats, or annotate the parameter as `completions: list[list[dict]]`."
)


class Attempt(NamedTuple):
    response: str
    row: dict[str, Any]
    prompt: str  # as the model saw it
    prompt_ids: list[int]
    response_ids: list[int]
    reasoning_opened: bool
    details: Details

    @property
    def plain_text(self) -> str:
        return self.response if self.details.plain_text is None else self.details.plain_text


class RewardInfo(NamedTuple):
    """How a user's reward is called on one row."""

    name: str
    framework: Framework
    takes_a_group: bool
    columns: list[str]  # those of the row that its parameters name
    takes_any_column: bool
    takes_ids: bool


class _Logs:
    """Takes what a TRL reward reports about its group."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns[column].extend(values)

    def of(self, index: int) -> dict[str, Any]:
        means = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        return means | {name: values[index] for name, values in self._columns.items() if index < len(values)}


class UsersReward:
    def __init__(self, name: str, function: Callable[..., Any], config: Config) -> None:
        self._name, self._function, self._config = name, function, config
        self._signature = Signature(function)

    def takes_a_group(self, row: dict[str, Any]) -> bool:
        return self._signature.framework(row) in TAKE_A_GROUP

    def describe(self, row: dict[str, Any]) -> RewardInfo:
        signature = self._signature
        framework = signature.framework(row)
        if "verl" in framework:
            found = (lookup(row, *keys)[0] for keys in (["data_source"], _GROUND_TRUTH_KEYS, ["extra_info"]))
            columns = [key.partition(".")[0] for key in found if key]
            wants_extras = signature.takes_any_keyword or {"extra_info", "extra_infos"} & {*signature.names}
            takes_any = bool(wants_extras) and not value_of(row, "extra_info")
        else:
            positions = {"TRL": 0, "AReaL": 4}.get(framework, 1 + signature.starts_with_the_prompt)
            columns, takes_any = list(signature.matches(positions, row).values()), signature.takes_any_keyword
        takes_ids = framework == "AReaL" or (framework == "TRL" and "completion_ids" in signature.names)
        return RewardInfo(self._name, framework, framework in TAKE_A_GROUP, columns, takes_any, takes_ids)

    async def marks(self, attempts: Sequence[Attempt]) -> list[Mark | BadResult]:
        """Several attempts only if it takes a group. A bad value among its results spoils only its own."""
        framework, logs = self._signature.framework(attempts[0].row), _Logs()
        try:
            results = await self._results(framework, attempts, logs)
        except BadResult as error:
            return [self._named(error)] * len(attempts)
        if len(results) < len(attempts):  # it was written for lists of one, and read only the first answer
            warnings.warn(f"{self._name} gave one score for a group, so it gets lists of one", stacklevel=1)
            return [mark for attempt in attempts for mark in await self.marks([attempt])]
        marks: list[Mark | BadResult] = []
        for index, result in enumerate(results):
            try:
                marks.append(mark_of(result, logs.of(index), may_abstain=framework == "TRL"))
            except BadResult as error:
                marks.append(self._named(error))
        return marks

    def _named(self, error: BadResult) -> BadResult:
        return BadResult(f"the reward function {self._name} {error}")

    async def _results(self, framework: Framework, attempts: Sequence[Attempt], logs: _Logs) -> list[Any]:
        # Copies, because a function may change what it is given, and the next must not see that.
        attempts = [attempt._replace(row=deepcopy(attempt.row)) for attempt in attempts]
        if self._config.rollout.command:
            self._require_the_scratch_folder(attempts[0].row)
        first = attempts[0]
        given: list[Any] = []
        match framework:
            case "TRL":
                offered = _as_lists([self._trl_arguments(attempt) for attempt in attempts])
                offered["trainer_state"] = _trainer_state(self._config, first.details.progress)
                offered |= {"log_metric": logs.log_metric, "log_extra": logs.log_extra}
            case "batched verl":
                lists = _as_lists([_verl_arguments(attempt) for attempt in attempts])
                offered = {f"{name}s": values for name, values in lists.items()}
            case "verl":
                offered = _verl_arguments(first)
            case "AReaL":
                texts = first.details.whole_prompt or first.prompt, first.details.whole_text or first.response
                given, offered = [*texts, list(first.prompt_ids), list(first.response_ids)], first.row
            case _ if self._signature.names == ["_attempt"]:  # the judge and the classifier
                given, offered = [first], {}
            case _ if self._signature.starts_with_the_prompt:
                given, offered = [first.prompt, first.response], first.row
            case _:
                extras = {"prompt": first.prompt} if "prompt" in self._signature.names else {}
                given, offered = [first.response], extras | first.row
        try:
            keywords = self._signature.keywords(len(given), offered)
        except TypeError as error:
            whose = "our" if framework == "areal-bus" else f"{framework}'s"
            raise BadRow(
                f"the reward function {self._name}, taken to have {whose} signature, cannot be called: "
                f"{error}. It can take {quoted(offered)}."
            ) from None
        try:
            call = partial(self._function, *given, **keywords)
            result = call() if inspect.iscoroutinefunction(call) else await outside_the_loop(call)
            if inspect.isawaitable(result):
                result = await result
        except TypeError as error:
            got_text = framework == "TRL" and isinstance(offered["completions"][0], str)
            if got_text and "string indices" in str(error):
                error.add_note(f"TypeError: {error}. {_WANTS_MESSAGES}")  # logs show only the last line
            raise
        if framework not in TAKE_A_GROUP:
            return [result]
        return as_scores(result, len(attempts), or_one=framework == "TRL")

    def _require_the_scratch_folder(self, row: dict[str, Any]) -> None:
        """On a machine that cannot see it, the reward would take the missing files for a wrong answer."""
        folder = row.get(SCRATCH_COLUMN)
        if not isinstance(folder, str) or os.path.lexists(folder):
            return
        if SCRATCH_COLUMN in self._signature.names:
            raise BadRow(
                f"the reward function {self._name} runs on {socket.gethostname()}, which cannot see the "
                f"command's scratch folder {folder}. Set rollout.scratch_root to a folder that generators "
                "and reward workers share."
            )
        del row[SCRATCH_COLUMN]  # it may take any keyword, and never read this one

    def _trl_arguments(self, attempt: Attempt) -> dict[str, Any]:
        data = self._config.data
        keys = data.prompt_key or "", *PROMPT_KEYS, *OTHER_PROMPT_KEYS
        prompt = value_of(attempt.row, *keys) or attempt.prompt
        messages = as_messages(prompt)
        if messages and not data.prefill:  # a finished chat ends with a solution, which the model never saw
            messages = split_prefill(messages)[0]
        completion: Any = attempt.plain_text
        if messages or self._signature.wants_messages:
            parsed = json.loads(attempt.details.message_json or "null")
            completion = [parsed or {"role": "assistant", "content": completion}]
            prompt = messages or [{"role": "user", "content": prompt}]
        withheld = {"prompt", "completion"}.difference(self._signature.names)  # as TRL does
        columns = {name: value for name, value in attempt.row.items() if name not in withheld}
        ids = list(attempt.response_ids)
        return columns | {"prompts": prompt, "completions": completion, "completion_ids": ids}


def _verl_arguments(attempt: Attempt) -> dict[str, Any]:
    row = attempt.row
    extra_info = structured(value_of(row, "extra_info")) or row
    if isinstance(extra_info, dict):
        scores = row.get("reward_scores", {})
        extra_info = extra_info | {"num_turns": attempt.details.turns, "rollout_reward_scores": scores}
        if SCRATCH_COLUMN in row:
            extra_info.setdefault(SCRATCH_COLUMN, row[SCRATCH_COLUMN])
    return {
        "data_source": value_of(row, "data_source"),
        "solution_str": attempt.plain_text,
        "ground_truth": value_of(row, *_GROUND_TRUTH_KEYS),
        "extra_info": extra_info,
    }


def _as_lists(rows: list[dict[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _trainer_state(config: Config, progress: Progress | None) -> SimpleNamespace:
    """The fields of transformers' TrainerState that have a true value here. To read another is an error."""
    progress = progress or Progress(step=0, steps=config.train.steps, epoch=0.0)
    return SimpleNamespace(
        global_step=progress.step,
        max_steps=progress.steps,
        epoch=progress.epoch,
        logging_steps=1,
        save_steps=config.train.checkpoint_every,
        is_local_process_zero=True,
        is_world_process_zero=True,
    )

"""For `check`: trying a reward on responses whose right score is known."""

import asyncio
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from areal_bus.cli.data_report import Sample
from areal_bus.cli.known_responses import BOXED, KINDS, OTHER_FORMS, RIGHT_KINDS, known_responses
from areal_bus.config.command import SCRATCH_COLUMN
from areal_bus.config.reward_names import BUILT_IN
from areal_bus.config.schema import Config
from areal_bus.data.own_scoring import is_scored_by_an_environment
from areal_bus.errors import UserError
from areal_bus.events import Details, Grade, Score
from areal_bus.records import Task, pack_ids
from areal_bus.rewards.frameworks import RewardInfo
from areal_bus.rewards.model_rewards import require_a_judge
from areal_bus.rewards.pool import GraderPool
from areal_bus.rollout.chat import Chat, Passage
from areal_bus.rollout.chat_images import with_readable_images
from areal_bus.schedule.evaluation import FULL_MARKS
from areal_bus.users_code import is_users

_JUDGED_TASKS = 4  # few, because each response is a request that may be paid for


class Trial(NamedTuple):
    task: int  # counted from 1
    kind: str
    score: Score

    @property
    def has_full_marks(self) -> bool:
        """As an evaluation counts it."""
        score = self.score
        counted = next(iter(score.parts.values()), score.reward) if score.accuracy is None else score.accuracy
        return counted is not None and counted >= FULL_MARKS

    @property
    def cause(self) -> str:
        return str(self.score.error).strip().splitlines()[-1]


class RewardTester:
    def __init__(self, chat: Chat, pool: GraderPool, config: Config, scratch: str) -> None:
        self._chat, self._pool, self._config, self._scratch = chat, pool, config, scratch

    def columns_json(self, task: Task) -> str:
        if not self._config.rollout.command:
            return task.columns_json
        return json.dumps(json.loads(task.columns_json) | {SCRATCH_COLUMN: self._scratch})

    async def try_sample(self, sample: Sample, must_run: bool) -> tuple[str, list[Trial]]:
        """The form in which results were written, and the trials. With `must_run`, a failure is an error."""
        await require_a_judge(self._config)
        if "judge" in self._config.reward.weights:
            sample = sample[:: math.ceil(len(sample) / _JUDGED_TASKS)]
        # One task goes first, or a reward that hangs would use up its time on every response.
        form, first = BOXED, await self._try_task(*sample[0], BOXED)
        if must_run:
            _require_it_runs(first)
        may_want_a_form = is_users(_first_reward(self._config)) and "judge" not in self._config.reward.weights
        if may_want_a_form and first[0].kind == "references" and not first[0].has_full_marks:
            for other in OTHER_FORMS:
                trials = await self._try_task(*sample[0], other)
                if trials[0].has_full_marks:
                    form, first = other, trials
                    break
        rest = await asyncio.gather(*(self._try_task(task, prompt, form) for task, prompt in sample[1:]))
        if must_run:
            for trials in rest:
                _require_it_runs(trials)
        return form, [trial for trials in (first, *rest) for trial in trials]

    async def _try_task(self, task: Task, prompt: Passage, form: str) -> list[Trial]:
        responses = known_responses(json.loads(task.columns_json), form, self._config)
        shared: dict[str, Any] = {
            "columns_json": self.columns_json(task),
            "prompt": prompt.text,
            "raw_prompt_ids": pack_ids(prompt.ids),
            "task_source": task.source,
            "details": Details(prompt_json=with_readable_images(task.prompt_json, task.images)),
        }
        requests = []
        for kind, text in responses.items():
            ids = (await self._chat.passage(text)).ids
            requests.append(Grade(key=kind, response=text, raw_response_ids=pack_ids(ids), **shared))
        scores = await self._grade(requests)
        return [Trial(task.row + 1, kind, score) for kind, score in zip(responses, scores, strict=True)]

    async def _grade(self, requests: list[Grade]) -> list[Score]:
        if not self._config.rollout.is_single_turn:
            return await asyncio.gather(*map(self._pool.grade, requests))
        together = await self._pool.grade_group(requests)
        if not all(score.error for score in together):
            return together
        # A reward that takes a group fails as a whole, even if only the empty response is the cause.
        alone = await asyncio.gather(*map(self._pool.grade, requests))
        return alone if any(score.error for score in alone) else together


def _first_reward(config: Config) -> str:
    """It decides on full marks."""
    return next(iter(config.reward.weights))


def _require_it_runs(trials: list[Trial]) -> None:
    """A failure on a training task's reference, or on all of its responses, is more than a warning."""
    first = trials[0]
    if first.score.error and (first.kind == "references" or all(trial.score.error for trial in trials)):
        raise UserError(f"reward.function fails on task {first.task} of data.train: {first.cause}")


def gradable(sample: Sample, config: Config) -> Sample:
    """Without the tasks that only an environment can score."""
    if config.reward.weights.keys().isdisjoint(BUILT_IN) or not is_users(config.rollout.workflow):
        return sample
    return [pair for pair in sample if not is_scored_by_an_environment(json.loads(pair[0].columns_json))]


def may_read_scratch(rewards: Sequence[RewardInfo], config: Config) -> bool:
    takes_it = any(reward.takes_any_column or SCRATCH_COLUMN in reward.columns for reward in rewards)
    return bool(config.rollout.command) and takes_it


def calling_lines(rewards: Sequence[RewardInfo], config: Config) -> Iterator[str]:
    if is_users(config.rollout.workflow):
        yield "reward: your workflow is not run here. These scores are what `episode.grade` would give it."
    if may_read_scratch(rewards, config):
        yield "reward: the scratch folder is empty here, so a reward that reads it may fail or score low."
    if "judge" in config.reward.weights:
        judge = config.reward.judge
        key = f"the key in {judge.api_key_env}" if judge.api_key_env else "no key"
        yield f"reward: the judge is {judge.model} at {judge.url}, with {key}"
    for reward in rewards:
        if reward.takes_a_group and not config.rollout.is_single_turn:
            yield (
                f"warning: the {reward.framework} reward {reward.name} gets a list of one answer, so it "
                "cannot compare answers. It gets the whole group only under rollout.workflow=single_turn"
                f"{', with no rollout.command' * bool(config.rollout.command)}."
            )
        elif reward.framework != "areal-bus":
            given = "a whole group" if reward.takes_a_group else "one answer"
            yield f"reward: {reward.name} is called as {reward.framework} calls it, with {given} at a time"


def trial_lines(name: str, form: str, trials: list[Trial]) -> Iterator[str]:
    has_right = any(trial.kind in RIGHT_KINDS for trial in trials)
    caveat = "" if has_right else ", which have no references to score"
    if form != BOXED:
        caveat = f", with results written as {json.dumps(form)}"
    yield f"reward on {len({trial.task for trial in trials})} tasks of {name}{caveat}:"
    for kind in KINDS:
        tried = [trial for trial in trials if trial.kind == kind]
        if rewards := _rewards(trials, kind):
            count = f"{sum(trial.has_full_marks for trial in tried)} of {len(tried)}"
            yield f"  {kind} score {statistics.fmean(rewards):.2f} on average, and {count} get full marks"


def trial_warnings(name: str, trials: list[Trial], config: Config) -> Iterator[str]:
    first = _first_reward(config)
    is_a_logit = first == "classifier" and not config.reward.classifier.label  # so 1 is not full marks
    for kind in KINDS:
        tried = [trial for trial in trials if trial.kind == kind]
        graded = [trial for trial in tried if not trial.score.error]
        if failed := [trial for trial in tried if trial.score.error]:
            yield f"warning: the reward fails on {kind} {_places(name, failed)}: {failed[0].cause}"
        if kind not in RIGHT_KINDS:
            if not is_a_logit and (passed := [trial for trial in graded if trial.has_full_marks]):
                yield f"warning: {kind} get full marks {_places(name, passed)}, which a model may exploit."
        elif first in BUILT_IN and (missed := [trial for trial in graded if not trial.has_full_marks]):
            yield (
                f"warning: the data's own {kind} count as wrong {_places(name, missed)}. "
                "Mend those rows, or check data.answer_key, data.tests_key and reward.function."
            )
    # A user's reward need not give full marks, but it should prefer what is right.
    right = [statistics.fmean(rewards) for kind in RIGHT_KINDS if (rewards := _rewards(trials, kind))]
    wrong = _rewards(trials, "wrong responses")
    if first not in (*BUILT_IN, "classifier") and right and wrong and max(right) <= statistics.fmean(wrong):
        yield (
            f"warning: right responses score no more than wrong ones in {name}. If the reward wants a format "
            "that they lack, try it on your own with `areal-bus grade`. Otherwise mend reward.function."
        )


def _rewards(trials: list[Trial], kind: str) -> list[float]:
    return [trial.score.reward for trial in trials if trial.kind == kind and trial.score.reward is not None]


def _places(name: str, trials: list[Trial]) -> str:
    numbers = ", ".join(str(trial.task) for trial in trials[:5]) + (" and others" if trials[5:] else "")
    return f"in {name}, {'tasks' if trials[1:] else 'task'} {numbers}"

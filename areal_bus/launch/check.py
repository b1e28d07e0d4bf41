"""Trying a run's algorithm and reward before it starts."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from areal_bus import users_code
from areal_bus.background import race
from areal_bus.bus.events import Grade
from areal_bus.config.algorithm import Algorithm
from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.launch.preflight import Inputs
from areal_bus.observe.tracking import missing_trackers
from areal_bus.rewards.pool import GraderPool
from areal_bus.rewards.reference import BadRow, references
from areal_bus.tasks.code_tests import tests_of
from areal_bus.tasks.columns import structured, value_of

_TRIED_TASKS = 16


def config_warnings(config: Config) -> Iterator[str]:
    algorithm = config.algorithm.resolved
    if config.rollout.group_size == 1 and algorithm.advantage in ("group", "leave_one_out"):
        yield "warning: with rollout.group_size=1 every advantage is 0, so nothing is learned"
    is_tuned = (algorithm.clip, algorithm.clip_high, algorithm.clip_decay) != (Algorithm().clip, None, 1)
    if is_tuned and algorithm.recomputes and config.train.minibatches == 1:
        yield "warning: the ratio is always 1, so no clip acts. Raise train.minibatches to use it."
    yield from (f"warning: {advice}" for _, advice in missing_trackers(config))


def try_the_algorithm(config: Config) -> None:
    for name in ("advantage", "loss"):
        if users_code.is_users(spec := getattr(config.algorithm.resolved, name)):
            users_code.load(spec, f"algorithm.{name}")


async def try_reward(inputs: Inputs) -> str:
    """Grade the first tasks' own reference answers, in a real grader. It tries the sandbox too."""
    pool = GraderPool(inputs.config, inputs.needs_sandbox, size=1)

    async def grade_references() -> str:
        rewards, has_references = [], False
        for task in islice(inputs.train_set, _TRIED_TASKS):
            response = _reference_response(json.loads(task.columns_json))
            has_references |= bool(response)
            score = await pool.grade(Grade(key="check", response=response, columns_json=task.columns_json))
            if score.reward is None:
                cause = str(score.error).strip().splitlines()[-1]
                raise UserError(f"reward.function fails on task {task.row + 1} of data.train: {cause}")
            rewards.append(score.reward)
        if not has_references:
            return f"it runs on the first {len(rewards)} tasks, which have no answers of their own to score"
        return (
            f"the first {len(rewards)} tasks' own answers score {sum(rewards) / len(rewards):.2f} on average"
        )

    return await race(pool.run(), grade_references())


def _reference_response(row: dict[str, Any]) -> str:
    with suppress(BadRow):
        if tests_of(row):
            programs = structured(value_of(row, "canonical_solution", "code", "solutions", "solution") or "")
            return str(programs[0] if isinstance(programs, list) and programs else programs)
        return "".join(f"\\boxed{{{each}}}" for each in references(row.get("answer"))[:1])
    return ""

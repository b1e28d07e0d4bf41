"""`areal-bus init` and `areal-bus check`: writing a config, and trying it before a run starts."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer
import uvloop

from areal_bus import users_code
from areal_bus.cli.arguments import ConfigArgument, Overrides, resume_lines
from areal_bus.cli.estimates import estimates
from areal_bus.config.algorithm import Algorithm
from areal_bus.config.load import load_config, read_config
from areal_bus.config.render import commented
from areal_bus.config.schema import Config
from areal_bus.controller.resuming import gather_inputs
from areal_bus.data.code_tests import tests_of
from areal_bus.data.columns import structured, value_of
from areal_bus.data.references import BadRow, references
from areal_bus.errors import UserError
from areal_bus.events import Grade
from areal_bus.inputs import Inputs
from areal_bus.launch.cluster import plan_cluster
from areal_bus.launch.placement import local_plan
from areal_bus.observe.tracking import missing_trackers
from areal_bus.rewards.pool import GraderPool
from areal_bus.system.devices import visible_gpus
from areal_bus.system.threads import race

_TRIED_TASKS = 16


def config_warnings(config: Config) -> Iterator[str]:
    algorithm = config.algorithm.resolved
    if config.rollout.group_size == 1 and algorithm.advantage in ("group", "leave_one_out"):
        yield "warning: with rollout.group_size=1 every advantage is 0, so nothing is learned"
    is_tuned = (algorithm.clip, algorithm.clip_high, algorithm.clip_decay) != (Algorithm().clip, None, 1)
    if is_tuned and algorithm.recomputes and config.train.minibatches == 1:
        yield "warning: the ratio is always 1, so no clip acts. Raise train.minibatches to use it."
    yield from (f"warning: {advice}" for _, advice in missing_trackers(config))


async def try_reward(inputs: Inputs) -> str:
    """Grade the references of the first tasks in a real grader, which also tests the sandbox."""
    pool = GraderPool(inputs.config, inputs.needs_sandbox, size=1)

    async def grade_references() -> str:
        rewards, has_references = [], False
        for index in range(min(len(inputs.train_set), _TRIED_TASKS)):
            task = inputs.train_set[index]
            response = _reference_response(json.loads(task.columns_json))
            has_references |= bool(response)
            score = await pool.grade(Grade(key="check", response=response, columns_json=task.columns_json))
            if score.reward is None:
                cause = str(score.error).strip().splitlines()[-1]
                raise UserError(f"reward.function fails on task {task.row + 1} of data.train: {cause}")
            rewards.append(score.reward)
        if not has_references:
            return f"it runs on the first {len(rewards)} tasks, which have no references to score"
        return (
            f"the first {len(rewards)} tasks' references score {sum(rewards) / len(rewards):.2f} on average"
        )

    return await race(pool.run(), grade_references())


def _reference_response(row: dict[str, Any]) -> str:
    with suppress(BadRow):
        if tests_of(row):
            programs = structured(value_of(row, "canonical_solution", "code", "solutions", "solution") or "")
            return str(programs[0] if isinstance(programs, list) and programs else programs)
        return "".join(f"\\boxed{{{reference}}}" for reference in references(row.get("answer"))[:1])
    return ""


def init(recipe: Annotated[str, typer.Argument(metavar="RECIPE")], overrides: Overrides = None) -> None:
    """Print a ready-made config to save and edit. Every setting is explained in a comment."""
    print(commented(read_config(recipe, overrides or [])), end="")


def check(source: ConfigArgument, overrides: Overrides = None) -> None:
    """Check a config without training. It tests the data, model and reward, and estimates memory and disk."""
    config = load_config(source, overrides or [])
    if config.cluster.node_count > 1 or config.cluster.gpus_per_node:
        plan = plan_cluster(config)
        config, choices, on_gpu = plan.config, plan.describe(), config.cluster.gpus_per_node > 0
    else:
        gpus = visible_gpus()
        choices, on_gpu = local_plan(config, gpus)[1], bool(gpus)
    inputs = gather_inputs(config)
    for name in ("advantage", "loss"):
        if users_code.is_users(spec := getattr(config.algorithm.resolved, name)):
            users_code.load(spec, f"algorithm.{name}")
    reward = uvloop.run(try_reward(inputs))
    sizes = {"train": inputs.train_set, **inputs.eval_sets}
    print("data: " + ", ".join(f"{len(tasks)} tasks in {name}" for name, tasks in sizes.items()))
    print(f"reward: {reward}", *choices, *config_warnings(config), sep="\n")
    print(*estimates(inputs, on_gpu), *resume_lines(config), sep="\n")

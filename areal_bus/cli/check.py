"""`areal-bus init` and `areal-bus check`: writing a config, and trying it before a run starts."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer
import uvloop

from areal_bus import users_code
from areal_bus.cli.arguments import ConfigArgument, Overrides, resume_lines
from areal_bus.cli.data_report import (
    prompt_lines,
    refused_image_lines,
    sample_prompts,
    too_long_lines,
    unread_lines,
)
from areal_bus.cli.demonstration_report import demonstration_lines, to_be_generated
from areal_bus.cli.estimates import estimates
from areal_bus.cli.mix_report import mix_lines
from areal_bus.cli.overlap import overlap_lines
from areal_bus.cli.reward_trial import (
    RewardTester,
    calling_lines,
    gradable,
    may_read_scratch,
    trial_lines,
    trial_warnings,
)
from areal_bus.config.algorithm import Algorithm
from areal_bus.config.command import find_program
from areal_bus.config.load import load_config, read_config
from areal_bus.config.render import commented
from areal_bus.config.schema import Config
from areal_bus.controller.resuming import gather_inputs
from areal_bus.data.image_library import LocalImages
from areal_bus.data.mix import by_source
from areal_bus.errors import UserError
from areal_bus.inputs import Inputs, naming_the_source
from areal_bus.launch.cluster import plan_cluster
from areal_bus.launch.placement import local_plan
from areal_bus.observe.text import printable
from areal_bus.observe.tracking import missing_trackers
from areal_bus.rewards.pool import GraderPool
from areal_bus.rollout.services import load_chats
from areal_bus.system.devices import visible_gpus
from areal_bus.system.threads import in_thread, race


def config_warnings(config: Config) -> Iterator[str]:
    yield from (f"warning: {advice}" for _, advice in missing_trackers(config))
    algorithm = config.algorithm.resolved
    if algorithm.is_supervised:
        return
    needs_a_group = algorithm.reward_weight and algorithm.advantage in ("group", "leave_one_out")
    if config.rollout.group_size == 1 and needs_a_group:
        lost = "only the teacher counts" if algorithm.teacher_weight else "nothing is learned"
        yield f"warning: with rollout.group_size=1 every advantage is 0, so {lost}"
    is_tuned = (algorithm.clip, algorithm.clip_high, algorithm.clip_decay) != (Algorithm().clip, None, 1)
    if is_tuned and algorithm.recomputes and config.train.minibatches == 1:
        yield "warning: the ratio is always 1, so no clip acts. Raise train.minibatches to use it."


def command_lines(config: Config) -> Iterator[str]:
    rollout = config.rollout
    if not rollout.command:
        return
    words = rollout.command
    with suppress(UserError):  # it may exist only on the cluster's nodes
        words = [find_program(words, rollout.working_folder), *words[1:]]
    yield f"command: {shlex.join(words)}, in {rollout.working_folder}, {rollout.commands_at_once} at once"
    yield (
        "command: it is your own program, and is not confined. It, and whatever the model has it run, can do "
        "all that you can. It is not run here: use `areal-bus try`."
    )


async def try_tasks(inputs: Inputs, pool: GraderPool, scratch: str) -> list[str]:
    """Encode and grade a sample of each set as a run would, which also tests the sandbox."""
    configs = inputs.config.configs_in_use
    chats = await in_thread(load_chats, inputs.model, configs)
    sources = by_source(inputs.train_set)
    sets = [(f"train.{name}" if name else "train", tasks) for name, tasks in sources.items()]
    lines: list[str] = []
    for name, tasks in (*sets, *inputs.eval_sets.items()):
        config, chat, is_trained = configs[tasks.source], chats[tasks.source], tasks in sources.values()
        if is_trained and tasks.source:
            lines += [f"source {tasks.source}:"]
        if tasks.rows_with_images:
            lines += [f"images: {tasks.rows_with_images} of the {len(tasks)} rows of {name} have images"]
        with naming_the_source(tasks.source):
            sample = sample_prompts(name, tasks, chat)
            if config.algorithm.resolved.is_supervised:
                own = replace(inputs, config=config, train_set=tasks if is_trained else inputs.train_set)
                lines += demonstration_lines(name, tasks, chat, own)
                if not (sample := to_be_generated(sample)):
                    lines += unread_lines(name, tasks, [], config)
                    continue
            else:
                lines += refused_image_lines(name, tasks, chat, sample)
            tester = RewardTester(chat, pool, config, scratch)
            rewards = await pool.describe(tester.columns_json(sample[0][0]), tasks.source)
            # The folder is empty here, so a reward that reads a command's files is not expected to work.
            must_run = is_trained and not may_read_scratch(rewards, config)
            with_references = [(task, prompt) for task, prompt in sample if not task.ungraded]
            graded = gradable(with_references, config)
            form, trials = await tester.try_sample(graded, must_run) if graded else ("", [])
        if is_trained:
            lines += [*prompt_lines(sample[0][1]), *calling_lines(rewards, config)]
        if len(graded) < len(with_references):
            lines += [f"reward: the environment gives it in {name}, and is not run here"]
        if graded:
            lines += [*trial_lines(name, form, trials), *trial_warnings(name, trials, config)]
        lines += [*unread_lines(name, tasks, rewards, config), *too_long_lines(name, sample, config)]
    return lines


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
    from areal_bus.cli.lora_report import lora_lines
    from areal_bus.cli.model_report import model_lines
    from areal_bus.models.loading import require_loadable  # imports torch, which takes seconds

    sets = ("train", inputs.train_set), *inputs.eval_sets.items()
    path = model_lines(config, inputs.model, on_gpu, any(tasks.rows_with_images for _, tasks in sets))
    if inputs.teacher:
        require_loadable(inputs.teacher.folder)
    pool = GraderPool(config, inputs.needs_sandbox, images=LocalImages(inputs.image))
    with tempfile.TemporaryDirectory() as scratch:
        tried = uvloop.run(race(pool.run(), try_tasks(inputs, pool, scratch)))
    lines = [
        "data: " + ", ".join(f"{tasks.task_count} tasks in {name}" for name, tasks in sets),
        *mix_lines(inputs),
        *inputs.notes,
        *overlap_lines(inputs.train_set, inputs.eval_sets),
        *command_lines(config),
        *tried,
        *choices,
        *path,
        *lora_lines(inputs),
        *config_warnings(config),
        *estimates(inputs, on_gpu),
        *resume_lines(config),
    ]
    print(*map(printable, lines), sep="\n")

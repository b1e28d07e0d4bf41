"""`areal-bus eval`: evaluating a model as a run would, but in this one process."""

import asyncio
from contextlib import nullcontext, suppress
from typing import Annotated

import structlog
import typer
import uvloop

from areal_bus.cli.arguments import ConfigOption, Overrides, optional_config, print_json, print_notes
from areal_bus.cli.one_process import with_services
from areal_bus.errors import UserError
from areal_bus.events import Generate
from areal_bus.inputs import Inputs, read_inputs
from areal_bus.observe.export import Write, answers_writer
from areal_bus.observe.rollouts import group_rows
from areal_bus.observe.speakers import Vocabulary
from areal_bus.observe.stored_groups import StoredGroup
from areal_bus.rewards.pool import GraderPool
from areal_bus.rollout.chat import load_tokenizer
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.groups import roll_out
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.store.evaluations import EvaluatedGroup

log = structlog.get_logger()


async def evaluate(inputs: Inputs, write: Write | None = None) -> None:
    """Print a line for each held-out set. The seeds are those of a run's evaluation at step 0.

    `write` gets each answer, as a row of `areal-bus rollouts --eval --text`.
    """
    config = inputs.config
    vocabulary = Vocabulary.of(load_tokenizer(inputs.model)) if write else None
    evaluations = Evaluations(inputs.eval_sets, config.eval.samples)
    evaluations.open((0, name) for name in inputs.eval_sets)

    async def answer_tasks(services: dict[str, RolloutServices]) -> None:
        while eval_tasks := evaluations.unassigned():
            eval_task = eval_tasks.popleft()
            task = inputs.eval_sets[eval_task.set][eval_task.row]
            work = Generate(lease=eval_task.lease, task=task, answers=config.eval.samples, evaluation=True)
            done = await roll_out(services[task.source], work)
            answers = done.group.answers
            if write:
                found = EvaluatedGroup(
                    lease=done.key, row=eval_task.row, discarded=done.discarded, group=done.group
                )
                for row in group_rows(StoredGroup.of_evaluation(0, eval_task.set, found), vocabulary):
                    write(row)
            if error := next((answer.error for answer in answers if answer.error), None):
                log.warning("grading failed", row=eval_task.row, error=error.strip().splitlines()[-1])
            if result := evaluations.record_answers(eval_task, answers):
                del result["step"]
                print_json(result | {"setup": inputs.eval_setup(eval_task.set)})

    async def answer_all(services: dict[str, RolloutServices]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(config.generator.max_concurrent // config.eval.samples):
                tasks.create_task(answer_tasks(services))

    await with_services(inputs, GraderPool(config, inputs.needs_sandbox), Watchdog(config), answer_all)


def _model_of(config: str, overrides: list[str]) -> str | None:
    """The model that the config itself names, if any."""
    with suppress(UserError):
        return optional_config(config, [item for item in overrides if not item.startswith("model=")]).model
    return None


def eval(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub name or a folder.")],
    overrides: Overrides = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="The tasks. Default: data.eval. For a source's own settings, give data.eval.SOURCE=FILE.",
        ),
    ] = None,
    config: ConfigOption = None,
    answers: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Keep the answers in a .parquet or .jsonl file, or print them: -."),
    ] = None,
) -> None:
    """Measure a model's accuracy and pass@k. The method is that of a run's evaluations."""
    given = [*(overrides or []), f"model={model}", *([f"data.eval={data}"] if data else [])]
    settings = optional_config(config, given)
    if config and settings.model_revision and _model_of(config, given) not in (None, settings.model):
        settings = optional_config(config, ["model_revision=null", *given])  # it is the other model's
    if not settings.data.eval:
        raise UserError("there is nothing to evaluate on. Give --data FILE.")
    with nullcontext() if answers is None else answers_writer(answers) as write:
        inputs = read_inputs(settings, for_training=False)
        print_notes(inputs.notes)
        uvloop.run(evaluate(inputs, write))

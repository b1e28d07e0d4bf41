"""Grading and evaluating with no run: the same graders, engines and episodes, in this one process."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

import structlog

from areal_bus.background import in_thread, race
from areal_bus.bus.events import Generate, Grade
from areal_bus.config.schema import Config
from areal_bus.engines.load import load_engine
from areal_bus.errors import UserError
from areal_bus.launch.devices import cores, visible_gpus
from areal_bus.launch.placement import gpus_per_process
from areal_bus.launch.preflight import Inputs
from areal_bus.models.source import context_tokens
from areal_bus.rewards.functions import built_in_graders
from areal_bus.rewards.pool import GraderPool
from areal_bus.rewards.reasoning import opens_reasoning
from areal_bus.rewards.reference import BadRow
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.tasks.chat import Chat
from areal_bus.tasks.columns import PROMPT_KEYS, lookup, quoted, value_of
from areal_bus.tasks.dataset import columns_json
from areal_bus.tasks.episode import Stage
from areal_bus.tasks.groups import roll_out
from areal_bus.tasks.layouts import as_messages, find_target
from areal_bus.tasks.rows import Row, read_rows
from areal_bus.tasks.workflows import load_workflow

log = structlog.get_logger()
Show = Callable[[dict[str, Any]], None]


async def grade_rows(source: str, config: Config, show: Show) -> None:
    """Every row is checked before the first is graded."""
    graders = built_in_graders(config.reward)
    jobs = [(row.columns, *_request(row, config, graders)) for row in read_rows(source, config.data)]
    if not jobs:
        raise UserError(f"{source}: has no rows.")
    needs_sandbox = bool(graders - {"math"}) and any(is_code for _, _, is_code in jobs)
    pool = GraderPool(config, needs_sandbox, config.reward.processes or min(cores(), len(jobs) // 8 + 1))

    async def grade_all() -> None:
        async with asyncio.TaskGroup() as tasks:
            scores = [tasks.create_task(pool.grade(request)) for _, request, _ in jobs]
            for (columns, _, _), pending in zip(jobs, scores, strict=True):
                score = await pending
                extras = {
                    name: value for name, value in (("rewards", score.parts), ("error", score.error)) if value
                }
                show(columns | {"reward": score.reward} | extras)

    await race(pool.run(), grade_all())


def _request(row: Row, config: Config, graders: frozenset[str]) -> tuple[Grade, bool]:
    key, response = lookup(row.columns, "response", "completion")
    if key is None or isinstance(response, list | dict):
        raise UserError(f'{row.place}: no text under "response". The columns are {quoted(row.columns)}.')
    columns = {name: value for name, value in row.columns.items() if name != key}
    try:
        answer, tests = find_target(columns, config.data, graders)
    except BadRow as error:
        raise UserError(f"{row.place}: {error}") from None
    prompt = value_of(columns, config.data.prompt_key or "", *PROMPT_KEYS)
    if messages := as_messages(prompt):
        prompt = "\n\n".join(message["content"] for message in messages)
    prompt = prompt if isinstance(prompt, str) else ""
    request = Grade(
        key=row.place,
        response="" if response is None else str(response),
        columns_json=columns_json(columns, answer),
        prompt=prompt,
        reasoning_opened=opens_reasoning(prompt),
    )
    return request, bool(tests)


async def evaluate(inputs: Inputs, show: Show) -> None:
    """With the seeds of a run's evaluation at step 0."""
    config = inputs.config
    gpus = visible_gpus()[: config.generator.tensor_parallel]
    gpus_per_process("generator", config, gpus)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    pool = GraderPool(config, inputs.needs_sandbox)
    evaluations = Evaluations(
        {name: len(each) for name, each in inputs.eval_sets.items()}, config.eval.samples
    )
    evaluations.open((0, name) for name in inputs.eval_sets)

    async def answer_questions(stage: Stage) -> None:
        workflow, context = load_workflow(config.rollout.workflow), context_tokens(config, inputs.model)
        while questions := evaluations.unassigned():
            question = questions.popleft()
            task = inputs.eval_sets[question.set][question.row]
            work = Generate(lease=question.lease, task=task, answers=config.eval.samples, evaluation=True)
            answers = (await roll_out(stage, workflow, work, context)).group.answers
            if error := next((each.error for each in answers if each.error), None):
                log.warning("grading failed", row=question.row, error=error.strip().splitlines()[-1])
            if result := evaluations.record(question, [answer.score for answer in answers]):
                del result["step"]
                show(result | {"setup": inputs.eval_setup(question.set)})

    async def answer_all() -> None:
        await pool.ready.wait()
        chat = await in_thread(Chat, inputs.model, config.data)
        stage = Stage(config, await load_engine(config, inputs.model, bool(gpus)), chat, pool.grade)
        async with asyncio.TaskGroup() as tasks:
            engine = tasks.create_task(stage.engine.run())
            at_once = config.generator.max_concurrent // config.eval.samples
            await asyncio.wait([tasks.create_task(answer_questions(stage)) for _ in range(at_once)])
            engine.cancel()

    await race(pool.run(), answer_all())

"""`areal-bus data` and `areal-bus grade`: trying out a data file and a reward without training."""

import asyncio
from typing import Annotated

import typer
import uvloop

from areal_bus import users_code
from areal_bus.cli.arguments import ConfigOption, Overrides, optional_config, print_json
from areal_bus.config.paths import absolute_source
from areal_bus.config.reward_names import built_in_graders
from areal_bus.config.schema import Config
from areal_bus.data.columns import PROMPT_KEYS, lookup, quoted, value_of
from areal_bus.data.dataset import DataSet, columns_json
from areal_bus.data.layouts import as_messages, find_target
from areal_bus.data.references import BadRow
from areal_bus.data.rows import Row, read_rows
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import Grade, Score
from areal_bus.rewards.pool import GraderPool
from areal_bus.rewards.reasoning import opens_reasoning
from areal_bus.system.devices import cores
from areal_bus.system.threads import race

File = Annotated[str, typer.Argument(metavar="FILE", help="A file, or any other value of data.train.")]


async def grade_rows(source: str, config: Config) -> None:
    """Print each row with its reward. Every row is checked before the first is graded."""
    graders = built_in_graders(config.reward)
    jobs = [(row.columns, *_request(row, config, graders)) for row in read_rows(source, config.data)]
    if not jobs:
        raise UserError(f"{source}: has no rows.")
    needs_sandbox = bool(graders - {"math"}) and any(is_code for _, _, is_code in jobs)
    pool = GraderPool(config, needs_sandbox, config.reward.processes or min(cores(), len(jobs) // 8 + 1))

    async def grade_all() -> list[Score]:
        async with asyncio.TaskGroup() as tasks:
            scores = [tasks.create_task(pool.grade(request)) for _, request, _ in jobs]
            for (columns, _, _), pending in zip(jobs, scores, strict=True):
                score = await pending
                extras = [("rewards", score.parts), ("error", score.error)]
                print_json(columns | {"reward": score.reward} | {key: item for key, item in extras if item})
        return [task.result() for task in scores]

    scores = await race(pool.run(), grade_all())
    if all(score.reward is None and score.error for score in scores):
        raise RunFailed(f"no row could be graded. The last error was:\n{scores[-1].error}")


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


def data(file: File, overrides: Overrides = None, config: ConfigOption = None) -> None:
    """Show how a data file is read. Prints each task as a line of JSON."""
    for task in DataSet(absolute_source(file), optional_config(config, overrides or [])).as_understood():
        print_json(task)


def grade(
    file: File,
    overrides: Overrides = None,
    reward: Annotated[str | None, typer.Option(help="math, code, FILE.py:NAME or module:NAME.")] = None,
    config: ConfigOption = None,
) -> None:
    """Score responses that you already have. Prints each row with the reward for its "response" column."""
    given = [*(overrides or []), *([f"reward.function={reward}"] if reward else [])]
    settings = optional_config(config, given)
    users_code.fingerprint(settings, "reward")  # fails early if a file is missing
    uvloop.run(grade_rows(absolute_source(file), settings))

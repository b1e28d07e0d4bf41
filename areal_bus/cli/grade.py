"""`areal-bus data` and `areal-bus grade`: trying a file and a reward, with no run."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

import typer
import uvloop

from areal_bus import users_code
from areal_bus.cli.arguments import ConfigOption, Overrides, optional_config, print_json
from areal_bus.config.paths import pinned_source
from areal_bus.config.reward_names import built_in_graders
from areal_bus.config.schema import Config
from areal_bus.data.columns import PROMPT_KEYS, lookup, quoted, value_of
from areal_bus.data.dataset import DataSet, columns_json
from areal_bus.data.layouts import as_messages, find_target
from areal_bus.data.references import BadRow
from areal_bus.data.rows import Row, read_rows
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import Grade
from areal_bus.rewards.pool import GraderPool
from areal_bus.rewards.reasoning import opens_reasoning
from areal_bus.system.devices import cores
from areal_bus.system.threads import race

File = Annotated[str, typer.Argument(metavar="FILE", help="Anything that data.train may name.")]


async def grade_rows(source: str, config: Config, show: Callable[[dict[str, Any]], None]) -> None:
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


def data(file: File, overrides: Overrides = None, config: ConfigOption = None) -> None:
    """Print each task as it is understood, as JSON Lines."""
    for task in DataSet(pinned_source(file), optional_config(config, overrides or [])).as_understood():
        print_json(task)


def grade(
    file: File,
    overrides: Overrides = None,
    reward: Annotated[str | None, typer.Option(help="math, code, FILE.py:NAME or module:NAME.")] = None,
    config: ConfigOption = None,
) -> None:
    """Print each row, in order, with the reward for its response."""
    settings = optional_config(
        config, [*(overrides or []), *([f"reward.function={reward}"] if reward else [])]
    )
    users_code.fingerprint(settings, "reward")
    errors = []

    def show(row: dict[str, Any]) -> None:
        errors.append(row["error"] if row["reward"] is None else None)
        print_json(row)

    uvloop.run(grade_rows(pinned_source(file), settings, show))
    if all(errors):
        raise RunFailed(f"no row could be graded. The last error was:\n{errors[-1]}")

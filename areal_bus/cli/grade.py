"""`areal-bus data` and `areal-bus grade`: trying out a data file and a reward without training."""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import structlog
import typer
import uvloop

from areal_bus import users_code
from areal_bus.cli.arguments import ConfigOption, Overrides, optional_config, print_json, print_notes
from areal_bus.config.paths import absolute_source
from areal_bus.config.reward_names import MODEL_REWARDS, built_in_graders
from areal_bus.config.schema import Config
from areal_bus.data.backslashes import has_stray_control, restored
from areal_bus.data.choices import RightChoice
from areal_bus.data.code_tests import CannotRun
from areal_bus.data.columns import OTHER_PROMPT_KEYS, PROMPT_KEYS, lookup, quoted, structured, value_of
from areal_bus.data.dataset import DataSet
from areal_bus.data.layouts import find_target, parse_row
from areal_bus.data.messages import as_messages
from areal_bus.data.own_scoring import gym_scoring
from areal_bus.data.prompts import split_prefill
from areal_bus.data.questions import RESTORED
from areal_bus.data.references import BadRow
from areal_bus.data.remarks import Remarks
from areal_bus.data.rows import Row, read_rows, refusal
from areal_bus.data.targets import choice_ways
from areal_bus.data.views import columns_json
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import Details, Grade, Score
from areal_bus.models import reward_models
from areal_bus.records import pack_ids
from areal_bus.rewards.model_rewards import require_a_judge
from areal_bus.rewards.pool import GraderPool
from areal_bus.rewards.reasoning import after_reasoning, opens_reasoning
from areal_bus.system.devices import cores
from areal_bus.system.threads import race

log = structlog.get_logger()
File = Annotated[str, typer.Argument(metavar="FILE", help="A file, or any other value of data.train.")]
SourceOption = Annotated[str, typer.Option(help="Use the settings of this source of the config's mix.")]


class _Job(NamedTuple):
    columns: dict[str, Any]
    request: Grade | Score  # its score already, if the sandbox cannot run its tests
    task: Any = None  # equal for the rows of one group
    is_code: bool = False


async def grade_rows(source: str, config: Config) -> None:
    """Print each row with its reward. Every row is checked before the first is graded."""
    jobs = list(_jobs(source, config))
    if not jobs:
        raise UserError(f"{source}: has no rows.")
    reward_models.require_usable([config.reward], config, for_training=False)
    await require_a_judge(config)
    needs_sandbox = bool(built_in_graders(config.reward) - {"math"}) and any(job.is_code for job in jobs)
    # One grader keeps a judge busy, and each would load a classifier of its own.
    size = 1 if config.reward.weights.keys() & MODEL_REWARDS else min(cores(), len(jobs) // 8 + 1)
    pool = GraderPool(config, needs_sandbox, config.reward.processes or size)
    scores = await race(pool.run(), _grade_and_print(pool, jobs))
    if all(score.error for score in scores):
        raise RunFailed(f"no row could be graded. The last error was:\n{scores[-1].error}")


async def _grade_and_print(pool: GraderPool, jobs: list[_Job]) -> list[Score]:
    await _warn_of_missing_ids(pool, [job.request for job in jobs if isinstance(job.request, Grade)])

    async def grade_group(group: list[_Job]) -> list[Score]:
        graded = iter(
            await pool.grade_group([job.request for job in group if isinstance(job.request, Grade)])
        )
        return [job.request if isinstance(job.request, Score) else next(graded) for job in group]

    groups = [list(group) for _, group in itertools.groupby(jobs, lambda job: job.task)]
    async with asyncio.TaskGroup() as tasks:
        pending = [tasks.create_task(grade_group(group)) for group in groups]
        for group, scores in zip(groups, pending, strict=True):
            for job, score in zip(group, await scores, strict=True):
                extras = {"rewards": score.parts, "logged": score.logged, "error": score.error}
                print_json(
                    job.columns
                    | {"reward": score.reward}
                    | {key: item for key, item in extras.items() if item}
                )
    return [score for scores in pending for score in scores.result()]


async def _warn_of_missing_ids(pool: GraderPool, requests: list[Grade]) -> None:
    lacking = next(
        (request for request in requests if request.response and not request.raw_response_ids), None
    )
    rewards = await pool.describe(lacking.columns_json) if lacking else []
    if names := [reward.name for reward in rewards if reward.takes_ids]:
        log.warning('these rewards get empty token ids, because a row has no "completion_ids"', rewards=names)


def _jobs(source: str, config: Config) -> Iterator[_Job]:
    graders = built_in_graders(config.reward)
    rows, remarks = list(read_rows(source, config.data)), Remarks()
    fits: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        fits[row.origin].update(choice_ways(row.columns, config.data))
    for row in rows:
        try:
            yield _job(row, config, graders, fits[row.origin], remarks)
        except CannotRun as error:
            yield _Job(row.columns, Score(key=row.place, error=str(error)))
        except BadRow as error:
            if config.data.bad_rows == "refuse":
                raise refusal(f"{row.place}: {error}") from None
            log.warning("row left out", place=row.place, because=str(error))
    print_notes(remarks.lines())


def _job(row: Row, config: Config, graders: frozenset[str], fits: Counter[str], remarks: Remarks) -> _Job:
    key, response = lookup(row.columns, "response", "completion")
    if key is None or isinstance(response, list | dict):
        raise BadRow(f'no text under "response". The columns are {quoted(row.columns)}.')
    columns = {name: value for name, value in row.columns.items() if name != key}
    answer, tests = find_target(columns, config.data, graders, fits)
    if not tests:  # as a run reads it. A model's own text never has a backspace or a form feed before a word.
        mended = restored(columns), restored(response) if has_stray_control(str(response)) else response
        if mended != (columns, response):
            remarks.add(RESTORED, row.place)
        columns, response = mended
    if isinstance(answer, RightChoice) and (remark := answer.remark()):
        remarks.add(remark, row.place)
    given = value_of(columns, config.data.prompt_key or "", *PROMPT_KEYS)
    prompt, in_prefill = given if isinstance(given, str) else "", False
    if messages := as_messages(given):
        prompt = "\n\n".join(message["content"] for message in messages)
        in_prefill = any(
            after_reasoning(start["content"], False) is None for start in split_prefill(messages)[1]
        )
    request = Grade(
        key=row.place,
        response="" if response is None else str(response),
        columns_json=columns_json(columns, answer),
        prompt=prompt,
        reasoning_opened=in_prefill or opens_reasoning(prompt),
        raw_prompt_ids=_ids(columns, "prompt_ids"),
        raw_response_ids=_ids(columns, "completion_ids", "response_ids"),
        details=_chat(columns, config) if config.reward.weights.keys() & MODEL_REWARDS else None,
    )
    return _Job(row.columns, request, given or columns, bool(tests or gym_scoring(columns)))


def _chat(columns: dict[str, Any], config: Config) -> Details:
    """The prompt as a run would give it to the judge or the classifier. A row need not have one."""
    if not value_of(columns, config.data.prompt_key or "", *PROMPT_KEYS, *OTHER_PROMPT_KEYS):
        return Details()
    return Details(prompt_json=parse_row(columns, config.data, frozenset()).prompt.as_json())


def _ids(columns: dict[str, Any], *names: str) -> bytes:
    ids = structured(value_of(columns, *names))
    are_ids = isinstance(ids, list) and all(isinstance(token, int) and 0 <= token < 1 << 31 for token in ids)
    return pack_ids(ids) if are_ids else b""


def data(
    file: File, overrides: Overrides = None, config: ConfigOption = None, source: SourceOption = ""
) -> None:
    """Show how a data file is read. Prints each task as a line of JSON."""
    tasks = DataSet(absolute_source(file), optional_config(config, overrides or []).for_source(source))
    print_notes(tasks.notes)
    for task in tasks.as_understood():
        print_json(task)


def grade(
    file: File,
    overrides: Overrides = None,
    reward: Annotated[
        str | None, typer.Option(help="math, code, judge, classifier, FILE.py:NAME or module:NAME.")
    ] = None,
    config: ConfigOption = None,
    source: SourceOption = "",
) -> None:
    """Score responses that you already have. Prints each row with the reward for its "response" column."""
    given = [*(overrides or []), *([f"reward.function={reward}"] if reward else [])]
    settings = optional_config(config, given)
    if source and reward:
        raise UserError("give --reward or --source, not both: a source has its own reward.")
    settings = settings.for_source(source)
    users_code.fingerprint(settings, "reward")  # fails early if a file is missing
    uvloop.run(grade_rows(absolute_source(file), settings))

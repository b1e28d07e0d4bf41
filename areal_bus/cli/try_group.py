"""`areal-bus try`: playing one group in this one process, to debug a workflow, an agent or a reward."""

import asyncio
import sys
from bdb import BdbQuit
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, NoReturn

import structlog
import typer
import uvloop

from areal_bus.cli.arguments import ConfigArgument, Overrides, print_notes
from areal_bus.cli.one_process import with_services
from areal_bus.config.load import load_config
from areal_bus.config.schema import Config
from areal_bus.data.mix import by_source
from areal_bus.engines.protocol import Engine
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import Generate, Grade, GroupDone, Reply
from areal_bus.inputs import Inputs, read_inputs
from areal_bus.observe.speakers import Vocabulary
from areal_bus.observe.turn_lines import group_lines
from areal_bus.records import Progress, Task
from areal_bus.rewards.pool import GraderPool
from areal_bus.rollout.chat import load_tokenizer
from areal_bus.rollout.episode import Episode, RolloutServices
from areal_bus.rollout.groups import roll_out
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.system.threads import race
from areal_bus.users_code import is_users

log = structlog.get_logger()
_PROGRESS_S = 5.0
_DEBUGGER_EVENTS = ("builtins.breakpoint", "pdb.Pdb")
_NO_ANSWERS = {
    "prompt_too_long": "has too long a prompt. Raise rollout.max_prompt_tokens, or choose another --row.",
    "response_too_long": "has too long a response. Raise rollout.max_new_tokens, or choose another --row.",
    "prompt_refused": "is refused by the chat template. Choose another --row.",
}


class Trial:
    def __init__(self, inputs: Inputs, work: Generate, raw: bool) -> None:
        self._inputs, self._work, self._raw = inputs, work, raw
        self._watchdog = Watchdog(inputs.config)

    async def run(self) -> GroupDone:
        from areal_bus.rewards.in_process import InProcessGrader  # no other command needs a grader's imports

        config, sandbox, source = self._inputs.config, self._inputs.needs_sandbox, self._work.task.source
        sys.addaudithook(self._notice_a_debugger)  # a breakpoint hook would stop in its own frame
        is_own = any(map(is_users, config.for_source(source).reward.weights))
        pool = InProcessGrader(config, sandbox) if is_own else GraderPool(config, sandbox, size=1)
        log.info(f"loading the reward, the workflow and {config.model}")
        try:
            return await with_services(self._inputs, pool, self._watchdog, self._play, [source])
        except* BdbQuit:
            raise RunFailed("you quit the debugger.") from None

    async def _play(self, by_source: dict[str, RolloutServices]) -> GroupDone:
        """It prints before the workflow's tear-down, which may fail."""
        services = by_source[self._work.task.source]
        graded: dict[int, str] = {}
        quit_debugging: asyncio.Future[NoReturn] = asyncio.Future()

        async def workflow(episode: Episode) -> float | Mapping[str, Any]:
            try:
                return await services.workflow(episode)
            except BdbQuit as error:  # which would cost only this answer
                sys.breakpointhook = lambda *_, **__: None
                if not quit_debugging.done():
                    quit_debugging.set_exception(error)
                raise

        async def note_and_grade(request: Grade) -> Reply:
            if not request.run_as_python and not request.group:
                graded[int(request.key.split("/")[1])] = request.response
            return await services.request(request)

        log.info("playing", row=self._work.task.row, answers=self._work.answers)
        playing = roll_out(replace(services, workflow=workflow, request=note_and_grade), self._work)
        done = await race(
            playing, self._show_progress(services.engine), asyncio.wait_for(quit_debugging, None)
        )
        vocabulary = Vocabulary.of(load_tokenizer(self._inputs.model))
        shown = graded if services.config.rollout.runs_users_code else {}
        for line in group_lines(done.group, vocabulary, self._raw, graded=shown):
            print(line)
        sys.stdout.flush()
        return done

    async def _show_progress(self, engine: Engine) -> NoReturn:
        while True:
            await asyncio.sleep(_PROGRESS_S)
            if not self._watchdog.has_no_limits:  # or it would write over a debugger's prompt
                log.info("playing", sampled_tokens=engine.sampled_tokens)
                for warning in self._watchdog.warnings():
                    log.warning(warning)

    def _notice_a_debugger(self, event: str, _: object) -> None:
        if event in _DEBUGGER_EVENTS:
            self._watchdog.lift_limits()


def _quick_to_start(config: Config) -> Config:
    """vLLM takes minutes to start on a GPU."""
    if config.generator.engine != "auto" or config.generator.tensor_parallel > 1:
        return config
    return config.model_copy(update={"generator": config.generator.model_copy(update={"engine": "torch"})})


def chosen_task(inputs: Inputs, source: str | None, row: int | None) -> Task:
    """In a mix, `row` counts skipped rows too, as it does in a stored rollout."""
    sources = by_source(inputs.train_set)
    name = source or next(iter(sources))
    tasks = sources[name]
    numbers = tasks.row_numbers if name else range(len(tasks))
    setting = f"data.train.{name}" if name else "data.train"
    if row is not None and row not in numbers:
        if row < numbers[-1]:
            raise UserError(f"--row {row}: that row of {setting} is skipped.")
        raise UserError(f"--row {row}: the last task of {setting} is {numbers[-1]}.")
    if len(sources) > 1 and not source:
        log.info(f"the task is from {name}. --source chooses among {', '.join(sources)}")
    return tasks[0 if row is None else numbers.index(row)]


def try_group(
    config: ConfigArgument,
    overrides: Overrides = None,
    row: Annotated[
        int | None, typer.Option(min=0, help="The task of data.train, counted from 0. Default: the first.")
    ] = None,
    answers: Annotated[
        int | None, typer.Option(min=1, help="How many answers to play. Default: rollout.group_size.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Also show the chat template's own tokens.")] = False,
    source: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The source of a mix to take it from. Default: the first."),
    ] = None,
) -> None:
    """Play one group in this process, and print its turns and rewards. breakpoint() works."""
    settings = _quick_to_start(load_config(config, overrides or []))
    if answers and answers > (most := max(settings.generator.max_concurrent, settings.rollout.group_size)):
        raise UserError(f"--answers {answers}: generator.max_concurrent allows {most} at once.")
    if answers and answers > 1 and settings.algorithm.resolved.is_supervised:
        raise UserError(f"--answers {answers}: a supervised row has one answer.")
    if source is not None and source not in (mix := settings.data.mix):
        raise UserError(f"--source {source}: data.train {'has ' + ', '.join(mix) if mix else 'is no mix'}.")
    log.info("reading the data")
    inputs = read_inputs(settings)
    print_notes(inputs.notes)
    work = Generate(
        lease="g0.0",
        task=chosen_task(inputs, source, row),
        answers=answers or settings.answers_per_task,
        evaluation=False,
        progress=Progress(step=0, steps=settings.train.steps, epoch=0.0),
    )
    done = uvloop.run(Trial(inputs, work, raw).run())
    if done.discarded and done.discarded in _NO_ANSWERS:
        raise UserError(f"row {work.task.row if row is None else row} {_NO_ANSWERS[done.discarded]}")
    if failed := sum(bool(answer.error) for answer in done.group.answers):
        raise RunFailed(f"{failed} of {work.answers} answers failed.")
    if done.discarded and work.answers > 1:
        log.warning(f"a run would drop this group, as {done.discarded}")

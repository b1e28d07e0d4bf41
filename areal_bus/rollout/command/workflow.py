"""The workflow that runs `rollout.command` once for each answer, and has its output graded."""

import asyncio
import json
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import cast

import structlog

from areal_bus.bus.open_files import raise_file_limit
from areal_bus.config.command import SCRATCH_COLUMN, find_program
from areal_bus.config.reward_names import key_variables
from areal_bus.config.schema import Config
from areal_bus.data.withheld import command_row
from areal_bus.engines.protocol import Engine
from areal_bus.rollout.command.limits import CommandLimits
from areal_bus.rollout.command.scratch import scratch_folder, scratch_home, scratch_root
from areal_bus.rollout.command.variables import episode_variables, shared_variables
from areal_bus.rollout.episode import Episode, Workflow
from areal_bus.rollout.grading import AnswerFailed
from areal_bus.rollout.notices import warn_once
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.system.encoding import to_system
from areal_bus.system.kept_command import KeptCommand, kept_command
from areal_bus.system.threads import race

log = structlog.get_logger()
MAX_STDOUT_BYTES = 1 << 20
KEPT_STDERR_BYTES = 4000


@asynccontextmanager
async def open_command(config: Config, watchdog: Watchdog | None = None) -> AsyncIterator[Workflow]:
    raise_file_limit()  # each command takes three pipes, a socket and its connections
    async with scratch_home(scratch_root(config)) as home:
        yield CommandWorkflow(config, home, watchdog)


class CommandWorkflow:
    def __init__(self, config: Config, home: Path, watchdog: Watchdog | None) -> None:
        assert config.rollout.command
        self._home, self._watchdog = home, watchdog
        self._folder = config.rollout.working_folder
        self._program = find_program(config.rollout.command, self._folder)
        self._words = [to_system(word) for word in config.rollout.command]
        self._script, self._script_time = (
            config.rollout.command_script,
            _changed_at(config.rollout.command_script),
        )
        self._variables = shared_variables(self._folder)
        for name in key_variables(config):  # or a model with a shell could print it into a stored answer
            self._variables.pop(name, None)
        # It serves in the order of arrival, so the oldest group never waits for a newer one.
        self._places = asyncio.Semaphore(config.rollout.commands_at_once)

    async def __call__(self, episode: Episode) -> float:
        async with AsyncExitStack() as until_graded:
            async with self._places:
                try:
                    scratch = await until_graded.enter_async_context(scratch_folder(self._home))
                    command, fault = await self._run(episode, scratch)
                except OSError as error:  # the machine has run out of processes, files or room
                    raise _failure(episode, f"could not be started: {error}", "") from None
            response = _response(episode, command, fault)
            return await episode.grade(response, {SCRATCH_COLUMN: str(scratch)})

    async def _run(self, episode: Episode, scratch: Path) -> tuple[KeptCommand, str | None]:
        """The command once it has ended, and what went wrong, if anything did."""
        sampler, config = episode._sampler, episode._services.config  # that of the task's source
        self._warn_of_an_edit()
        row = command_row(episode.row, episode.messages, config)
        stdin = json.dumps(row).encode() + b"\n"
        variables = self._variables | episode_variables(episode.base_url, episode.api_key, scratch)
        limits = CommandLimits(sampler.engine, config.rollout)
        sampler.engine = cast(Engine, limits)
        async with kept_command(
            self._program, self._words, self._folder, variables, stdin, MAX_STDOUT_BYTES, KEPT_STDERR_BYTES
        ) as command:
            try:
                fault = await race(
                    _wait(command.ended),
                    _wait(command.stdout.overflowed),
                    _wait(limits.must_stop),
                    self._wait_for_the_time_limit(limits),
                )
            finally:
                episode._close()  # a call that is still running has no reader
        if (
            not scratch.is_symlink() and not scratch.exists()
        ):  # the reward would take it for another machine's
            scratch.mkdir(parents=True)
        if limits.has_called_too_often:
            most = config.rollout.command_max_calls
            fault = f"made more than {most} calls (rollout.command_max_calls)"
            sampler.overflowed(f"The command {fault}.")
            warn_once(f"command {fault}, so its answer is truncated.")
        elif command.stdout.overflowed.is_set():
            fault = f"printed more than {MAX_STDOUT_BYTES} bytes to stdout"
        return command, fault or _how_it_failed(command.status)

    def _warn_of_an_edit(self) -> None:
        """A workflow is loaded once, but each command reads its files again."""
        if (changed_at := _changed_at(self._script)) != self._script_time:
            self._script_time = changed_at
            log.warning(
                f"{self._script} has changed, and the commands that start from now on run the new code"
            )

    async def _wait_for_the_time_limit(self, limits: CommandLimits) -> str | None:
        while True:
            left_s, fault = limits.time_left()
            if left_s <= 0 and not (self._watchdog and self._watchdog.has_no_limits):
                return fault
            await asyncio.sleep(max(left_s, 0.1))


def _changed_at(script: Path | None) -> float | None:
    with suppress(OSError):
        return script.stat().st_mtime if script else None
    return None


async def _wait(event: asyncio.Event) -> str | None:
    await event.wait()
    return None


def _how_it_failed(status: int) -> str | None:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else None


def _response(episode: Episode, command: KeptCommand, fault: str | None) -> str:
    sampler, stdout = episode._sampler, command.stdout.text.rstrip("\r\n")
    if sampler.engine_failure:
        raise sampler.engine_failure
    if not sampler.tree.has_sampled:
        fault = f"{fault or 'ended'} with no reply from the model to train on"
        raise _failure(episode, fault, command.stderr.text, sampler.overflow)
    if fault and not sampler.overflow:
        raise _failure(episode, fault, command.stderr.text)
    # Few agents survive being told that the context is full. That is a truncated answer, not a crash.
    return stdout or sampler.latest_text if fault else stdout


def _failure(episode: Episode, fault: str, stderr: str, cause: str | None = None) -> AnswerFailed:
    """Its last line must say it all, because logs and `status` show only that."""
    lines = stderr.strip().splitlines()
    cause = cause or (lines and f"Its stderr ends: {lines[-1].strip()[:300]}") or ""
    if refusal := episode._conversation.refusal:
        cause = f"Its last request was refused: {refusal} {cause}"
    summary = f"rollout.command {fault}. {cause}".strip()
    log.info(summary, answer=episode._sampler.name)
    warn_once("answer failed", summary)
    return AnswerFailed("\n".join([*lines, summary]))

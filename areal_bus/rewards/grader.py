"""One grader process: a JSON line in for each answer, group or program, and a JSON line out."""

import asyncio
import gc
import json
import os
import sys
import traceback
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NoReturn

from areal_bus import users_code
from areal_bus.config.reward_names import BUILT_IN, MODEL_REWARDS, short_names
from areal_bus.config.schema import Config
from areal_bus.data.code_tests import tests_of
from areal_bus.data.own_scoring import gym_scoring, is_scored_by_an_environment
from areal_bus.data.references import BadRow
from areal_bus.errors import UserError
from areal_bus.events import Details, Mark, Score
from areal_bus.rewards import model_rewards
from areal_bus.rewards.call_loop import CallLoop
from areal_bus.rewards.code import code_reward
from areal_bus.rewards.frameworks import Attempt, RewardInfo, UsersReward
from areal_bus.rewards.gym import gym_reward
from areal_bus.rewards.images import opened_images
from areal_bus.rewards.jobs import Fields
from areal_bus.rewards.keeper import fork_a_kept_grader
from areal_bus.rewards.marks import BadResult, total
from areal_bus.rewards.signatures import is_async
from areal_bus.sandbox.client import Sandbox
from areal_bus.users_modules import FrozenSources, imported_so_far

MAX_RESPONSE_CHARACTERS = 2 << 20
_LONGEST_REPLY = 16 << 20  # it must fit on the bus
_LONGEST_TEXT = 4000
_LONGEST_TOOL_OUTPUT = 1000
_TURNS_TO_START = 6  # of the loop, by which a new call has taken its first steps


class Grader:
    """It loads the rewards in `specs`, or all of them, for each source of tasks."""

    def __init__(
        self, config: Config, on_run: Callable[[float], None], specs: Collection[str] | None = None
    ) -> None:
        self.sandbox = Sandbox(config.sandbox, on_run)
        self.async_specs: list[str] = []
        self._functions: dict[tuple[str, str], Callable[..., Any]] = {}
        self._by_source: dict[str, _Rewards] = {}
        for source, own in config.source_configs.items():
            rewards = self._by_source[source] = _Rewards(own, self.sandbox)
            for spec in own.reward.weights:
                if specs is None or spec in specs:
                    rewards.add(spec, None if spec in BUILT_IN else self._load(spec, own))

    async def do(self, job: Fields) -> Fields:
        if "python" in job:
            return self.run_python(job["python"])
        row, rewards = json.loads(job["columns_json"]), self._by_source[job["task_source"]]
        if "describe" in job:
            return {"rewards": rewards.describe(row)}
        row |= (images := opened_images(job))
        if job["group"]:
            attempts = []
            for member in job["group"]:
                own_row = json.loads(member["columns_json"]) | images if member["columns_json"] else row
                attempts.append(_attempt(member | {"prompt": job["prompt"]}, own_row))
            score = await rewards.grade_group(job["specs"], attempts)
        else:
            score = await rewards.grade(job["specs"], _attempt(job, row), job["in_group"])
        return score.model_dump(exclude={"key"})

    def run_python(self, source: str) -> dict[str, Any]:
        outcome = self.sandbox.run(source, "", as_a_tool=True)
        text, half = outcome.output.strip(), _LONGEST_TOOL_OUTPUT // 2
        if len(text) > _LONGEST_TOOL_OUTPUT:
            text = f"{text[:half]}\n...\n{text[-half:]}"
        return {"output": f"{text}\nStopped: {outcome.stopped}.".strip() if outcome.stopped else text}

    def _load(self, spec: str, config: Config) -> Callable[..., Any]:
        """Sources that give a model the same settings share it."""
        is_a_model = spec in MODEL_REWARDS
        key = spec, getattr(config.reward, spec).model_dump_json() if is_a_model else ""
        if key not in self._functions:
            function = (
                model_rewards.create(spec, config) if is_a_model else users_code.load(spec, "reward.function")
            )
            self._functions[key] = function
            self.async_specs += [spec] if is_async(function) else []
        return self._functions[key]


class _Rewards:
    """Those of one source. A request names the ones to call, by their specs."""

    def __init__(self, config: Config, sandbox: Sandbox) -> None:
        self._config, self._sandbox, self._names = config, sandbox, short_names(config.reward)
        self._built_in: dict[str, Callable[[Attempt], float]] = {}
        self._users: dict[str, UsersReward] = {}

    def add(self, spec: str, function: Callable[..., Any] | None) -> None:
        if function is None:
            self._built_in[spec] = self._load_built_in(spec)
        else:
            self._users[spec] = UsersReward(self._names[spec], function, self._config)

    def describe(self, row: dict[str, Any]) -> list[RewardInfo]:
        return [reward.describe(row) for spec, reward in self._users.items() if spec not in MODEL_REWARDS]

    async def grade(self, specs: list[str], attempt: Attempt, in_group: bool) -> Score:
        if len(attempt.response) > MAX_RESPONSE_CHARACTERS:
            raise BadRow(f"the response is longer than the limit of {MAX_RESPONSE_CHARACTERS} characters.")
        marks = {
            self._names[spec]: Mark(score=reward(attempt))
            for spec, reward in self._built_in.items()
            if spec in specs
        }
        for spec, reward in self._users.items():
            if spec in specs and not (in_group and reward.takes_a_group(attempt.row)):
                (mark,) = await reward.marks([attempt])
                if isinstance(mark, BadResult):
                    return Score(key="", error=str(mark))
                marks[self._names[spec]] = mark
        if len(marks) < len(self._names):
            return Score(key="", marks=marks)
        return total(self._config.reward, "", marks)

    async def grade_group(self, specs: list[str], attempts: list[Attempt]) -> Score:
        """Call the rewards that `grade` left out."""
        marks: list[dict[str, Mark]] = [{} for _ in attempts]
        failures: dict[int, Score] = {}
        for spec, reward in self._users.items():
            if spec in specs and reward.takes_a_group(attempts[0].row):
                for index, mark in enumerate(await reward.marks(attempts)):
                    if isinstance(mark, BadResult):
                        failures[index] = Score(key="", error=str(mark))
                    else:
                        marks[index][self._names[spec]] = mark
        scores = [failures.get(index) or Score(key="", marks=own) for index, own in enumerate(marks)]
        return Score(key="", group=scores)

    def _load_built_in(self, spec: str) -> Callable[[Attempt], float]:
        if spec != "code":
            from areal_bus.rewards.choices import row_reward  # takes a second

        def built_in(attempt: Attempt) -> float:
            row, opened = attempt.row, attempt.reasoning_opened
            if spec == "auto" and (scoring := gym_scoring(row)):
                return gym_reward(attempt.response, row, scoring, self._sandbox, opened)
            if spec != "math" and (tests := tests_of(row, self._config.data.tests_key)):
                return code_reward(attempt.response, tests, self._sandbox, opened)
            if spec == "code":
                raise BadRow("the row has no tests.")
            if is_scored_by_an_environment(row):
                raise BadRow("the row has no reference, so only its environment can give a reward.")
            return row_reward(attempt.response, row, opened)

        return built_in


def _attempt(job: dict[str, Any], row: dict[str, Any]) -> Attempt:
    return Attempt(
        response=job["response"],
        row=row,
        prompt=job["prompt"],
        prompt_ids=job["prompt_ids"],
        response_ids=job["response_ids"],
        reasoning_opened=job["reasoning_opened"],
        details=Details.model_validate(job["details"] or {}),
    )


class _Pipes:
    """They move out of the way of a reward function that prints or reads."""

    def __init__(self) -> None:
        self.requests, self._replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def receive(self) -> Any:
        return json.loads(self.requests.readline() or os._exit(0))

    def send(self, reply: Fields) -> None:
        if len(line := json.dumps(reply)) >= _LONGEST_REPLY:
            error = f"the rewards logged more than {_LONGEST_REPLY} bytes in one call. Log less."
            line = json.dumps(
                {key: reply[key] for key in reply.keys() & {"number", "was_held_up"}} | {"error": error}
            )
        sys.stdout.flush()
        print(line, file=self._replies, flush=True)


async def _reply(grader: Grader, job: Fields) -> Fields:
    try:
        return await grader.do(job)
    except (BadRow, UserError) as error:
        return {"error": str(error)[:_LONGEST_TEXT]}
    except (Exception, asyncio.CancelledError):
        return {"error": traceback.format_exc()[-_LONGEST_TEXT:]}
    except BaseException:  # such as sys.exit(). Python would first wait for the other calls' threads.
        sys.stdout.flush()
        os._exit(1)


async def _serve_in_turn(grader: Grader, pipes: _Pipes, job: Fields) -> NoReturn:
    while True:
        pipes.send(await _reply(grader, job))
        job = pipes.receive()


async def _serve_together(grader: Grader, pipes: _Pipes, loop: CallLoop) -> None:
    has_a_line = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(loop.keep_time())
        while True:
            has_a_line.clear()
            loop.add_reader(pipes.requests, has_a_line.set)
            pipes.send({"listening": True})
            await has_a_line.wait()
            loop.remove_reader(pipes.requests)
            tasks.create_task(loop.call(pipes.receive(), partial(_reply, grader), pipes.send))
            # A call that blocks at once thus leaves the next to another grader.
            for _ in range(_TURNS_TO_START):
                await asyncio.sleep(0)


def main() -> None:
    fork_a_kept_grader(*json.loads(sys.argv[1]))
    pipes = _Pipes()
    config_json, needs_sandbox, sources, specs = pipes.receive()
    FrozenSources(sources).install()
    config = Config.model_validate_json(config_json)
    try:
        grader = Grader(config, lambda seconds: pipes.send({"busy_s": seconds}), specs)
        if needs_sandbox:
            grader.sandbox.start()
    except UserError as error:
        pipes.send({"error": str(error)[:_LONGEST_TEXT]})
        return
    gc.freeze()  # or every collection would walk all of sympy
    gc.set_threshold(50_000)
    imported = list(map(str, imported_so_far())) if sources else []
    pipes.send({"imported": imported, "async_specs": grader.async_specs})
    # Either way there is one loop for all calls, because an async client is bound to its loop.
    if "note_path" in (first := pipes.receive()):
        longest_s = max(own.reward.timeout_s for own in config.source_configs.values())
        loop = CallLoop(first["note_path"], longest_s)
        loop.run_until_complete(_serve_together(grader, pipes, loop))
    else:
        asyncio.new_event_loop().run_until_complete(_serve_in_turn(grader, pipes, first))


if __name__ == "__main__":
    main()

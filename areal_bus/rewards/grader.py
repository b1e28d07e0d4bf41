"""One grader process: a JSON line in for each answer, group or program, and a JSON line out."""

import asyncio
import gc
import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from areal_bus import users_code
from areal_bus.config.reward_names import short_names
from areal_bus.config.schema import Config
from areal_bus.data.code_tests import tests_of
from areal_bus.data.own_scoring import gym_scoring, is_scored_by_an_environment
from areal_bus.data.references import BadRow
from areal_bus.errors import UserError
from areal_bus.events import Details, Mark, Score
from areal_bus.rewards.code import code_reward
from areal_bus.rewards.frameworks import Attempt, UsersReward
from areal_bus.rewards.gym import gym_reward
from areal_bus.rewards.keeper import fork_a_kept_grader
from areal_bus.rewards.marks import BadResult, total
from areal_bus.sandbox.client import Sandbox
from areal_bus.users_modules import FrozenSources, imported_so_far

MAX_RESPONSE_CHARACTERS = 2 << 20
_LONGEST_REPLY = 16 << 20  # it must fit on the bus
_LONGEST_TEXT = 4000
_LONGEST_TOOL_OUTPUT = 1000


class Grader:
    def __init__(self, config: Config, on_run: Callable[[float], None]) -> None:
        self.sandbox = Sandbox(config.sandbox, on_run)
        self._config = config
        self._built_in: dict[str, Callable[[Attempt], float]] = {}
        self._users: dict[str, UsersReward] = {}
        loop = asyncio.new_event_loop()  # one for all calls, because an async client is bound to its loop
        for spec, name in short_names(config.reward).items():
            if users_code.is_users(spec):
                self._users[name] = UsersReward(name, users_code.load(spec, "reward.function"), config, loop)
            else:
                self._built_in[name] = self._load_built_in(spec)

    def do(self, job: dict[str, Any]) -> dict[str, Any]:
        if "python" in job:
            return self.run_python(job["python"])
        row = json.loads(job["columns_json"])
        if "describe" in job:
            return {"rewards": [reward.describe(row) for reward in self._users.values()]}
        if job["group"]:
            attempts = []
            for member in job["group"]:
                own_row = json.loads(member["columns_json"]) if member["columns_json"] else row
                attempts.append(_attempt(member | {"prompt": job["prompt"]}, own_row))
            score = self.grade_group(attempts)
        else:
            score = self.grade(_attempt(job, row), job["in_group"])
        return score.model_dump(exclude={"key"})

    def grade(self, attempt: Attempt, in_group: bool) -> Score:
        if len(attempt.response) > MAX_RESPONSE_CHARACTERS:
            raise BadRow(f"the response is longer than the limit of {MAX_RESPONSE_CHARACTERS} characters.")
        marks = {name: Mark(score=reward(attempt)) for name, reward in self._built_in.items()}
        for name, reward in self._users.items():
            if not (in_group and reward.takes_a_group(attempt.row)):
                (mark,) = reward.marks([attempt])
                if isinstance(mark, BadResult):
                    return Score(key="", error=str(mark))
                marks[name] = mark
        if self._users.keys() - marks.keys():
            return Score(key="", marks=marks)
        return total(self._config.reward, "", marks)

    def grade_group(self, attempts: list[Attempt]) -> Score:
        """Call the rewards that `grade` left out."""
        marks: list[dict[str, Mark]] = [{} for _ in attempts]
        failures: dict[int, Score] = {}
        for name, reward in self._users.items():
            if reward.takes_a_group(attempts[0].row):
                for index, mark in enumerate(reward.marks(attempts)):
                    if isinstance(mark, BadResult):
                        failures[index] = Score(key="", error=str(mark))
                    else:
                        marks[index][name] = mark
        scores = [failures.get(index) or Score(key="", marks=own) for index, own in enumerate(marks)]
        return Score(key="", group=scores)

    def run_python(self, source: str) -> dict[str, Any]:
        outcome = self.sandbox.run(source, "", as_a_tool=True)
        text, half = outcome.output.strip(), _LONGEST_TOOL_OUTPUT // 2
        if len(text) > _LONGEST_TOOL_OUTPUT:
            text = f"{text[:half]}\n...\n{text[-half:]}"
        return {"output": f"{text}\nStopped: {outcome.stopped}.".strip() if outcome.stopped else text}

    def _load_built_in(self, spec: str) -> Callable[[Attempt], float]:
        if spec != "code":
            from areal_bus.rewards.choices import row_reward  # takes a second

        def built_in(attempt: Attempt) -> float:
            row, opened = attempt.row, attempt.reasoning_opened
            if spec == "auto" and (scoring := gym_scoring(row)):
                return gym_reward(attempt.response, row, scoring, self.sandbox, opened)
            if spec != "math" and (tests := tests_of(row, self._config.data.tests_key)):
                return code_reward(attempt.response, tests, self.sandbox, opened)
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


def main() -> None:
    fork_a_kept_grader(*json.loads(sys.argv[1]))
    # The pipes move out of the way of a reward function that prints or reads.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send(reply: dict[str, Any]) -> None:
        if len(line := json.dumps(reply)) >= _LONGEST_REPLY:
            raise BadRow(f"the rewards logged more than {_LONGEST_REPLY} bytes in one call. Log less.")
        print(line, file=replies, flush=True)

    config_json, needs_sandbox, sources = json.loads(requests.readline())
    FrozenSources(sources).install()
    try:
        grader = Grader(Config.model_validate_json(config_json), lambda seconds: send({"busy_s": seconds}))
        if needs_sandbox:
            grader.sandbox.start()
    except UserError as error:
        send({"error": str(error)[:_LONGEST_TEXT]})
        return
    gc.freeze()  # or every collection would walk all of sympy
    gc.set_threshold(50_000)
    send({"imported": list(map(str, imported_so_far())) if sources else []})
    for line in requests:
        try:
            send(grader.do(json.loads(line)))
        except (BadRow, UserError) as error:
            send({"error": str(error)[:_LONGEST_TEXT]})
        except Exception:
            send({"error": traceback.format_exc()[-_LONGEST_TEXT:]})
        sys.stdout.flush()


if __name__ == "__main__":
    main()

"""Episodes that the real verifiers plays against the real endpoint."""

import json

import pytest

from areal_bus import UserError
from tests.environments.playing import config_for, playing, processes_of, saying, tasks_of
from tests.support.processes import alive

pytestmark = pytest.mark.verifiers
TASKSET = """
import asyncio, os
import verifiers.v1 as vf

__all__ = ["Numbers", "TwoTurns"]

class Number(vf.TaskData):
    number: int

class Say(vf.Task[Number]):
    @vf.reward(weight=0.5)
    async def right(self, trace):
        print("a taskset may print")
        if trace.last_reply == "crash":
            os._exit(1)
        return float(int(trace.last_reply) == self.data.number)

    @vf.reward(weight=0.125)
    async def turns(self, trace):
        return trace.num_turns

class Settings(vf.TasksetConfig):
    start: int = 0

class Numbers(vf.Taskset[Say, Settings]):
    INFINITE = True

    def load(self):
        for number in range(self.config.start, 10**9):
            yield Say(Number(system_prompt="Be brief.", number=number), self.config.task)

class Roles(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()

class TwoTurns(vf.Env[Roles]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as chat:
            if (await chat.turn(f"Say {task.data.number}.")).last_reply == "what?":
                await chat.turn("You heard me.")
"""


@pytest.fixture
def taskset(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # for its cache, and so that it finds nobody's account
    (tmp_path / "numbers_taskset.py").write_text(TASKSET)
    return repr(str(tmp_path / "numbers_taskset.py"))


async def test_its_own_tasks_turns_and_rewards_are_used_and_a_failure_costs_one_answer(taskset, tmp_path):
    config = config_for(tmp_path, f"Verifiers({taskset}, concurrency=1)")
    tasks = tasks_of(config, "workflow:tasks:size=2,skip=1,start=6", True)
    environments = [json.loads(tasks[index].columns_json)["environment"] for index in range(len(tasks))]
    assert [json.loads(task["task_json"])["number"] for task in environments] == [7, 8]
    async with playing(config) as player:
        (first,) = processes_of("verifiers")
        (answer,) = await player.play(tasks[0], saying("what?", "7"))
        assert (answer.reward, answer.error, answer.branches) == (0.75, None, [])
        assert "Be brief." in player.prompts[0] and "Say 7." in player.prompts[0]
        assert "bash" not in player.prompts[0]
        failed, crashed, wrong = await player.play(tasks[1], saying("eight", "crash", "7"), 3)
        assert "invalid literal" in failed.error and "died" in crashed.error
        assert (failed.reward, crashed.reward, wrong.reward) == (None, None, 0.125)
        (second,) = processes_of("verifiers")
    assert not alive([first, second])


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({}, "give a size"),
        ({"player": {"harness": {"id": "bash"}}}, "runs the model's code, so say where"),
    ],
)
def test_what_cannot_be_played_safely_or_to_its_end_is_refused(taskset, tmp_path, settings, error):
    with pytest.raises(UserError, match=error):
        tasks_of(config_for(tmp_path, f"Verifiers({taskset}, settings={settings})"))


TOOL_TASKSET = """
import verifiers.v1 as vf

__all__ = ["Lookups"]

class Vault(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "vault"

    @vf.tool
    def open(self, door: int) -> str:
        "Look behind a door."
        return f"coins: {door * 7}"

class Lookup(vf.Task[vf.TaskData]):
    @classmethod
    def toolsets(cls, config):
        return [Vault(vf.ToolsetConfig())]

    @vf.reward
    async def right(self, trace):
        return float(trace.last_reply == "21")

class Lookups(vf.Taskset[Lookup, vf.TasksetConfig]):
    def load(self):
        return [Lookup(vf.TaskData(prompt="What is behind door 3?"), self.config.task)]

if __name__ == "__main__":
    Vault.run()
"""


async def test_its_tools_are_called_and_running_out_of_tokens_is_no_error(taskset, tmp_path):
    (tmp_path / "vault.py").write_text(TOOL_TASKSET)
    here = {"agent": {"runtime": {"type": "subprocess"}}}  # which must not bring verifiers' default, a shell
    config = config_for(tmp_path, f"Verifiers('{tmp_path}/vault.py', settings={here})")
    task = tasks_of(config)[0]
    call = '<tool_call>\n{"name": "vault_open", "arguments": {"door": 3}}\n</tool_call>'
    async with playing(config) as player:
        (answer,) = await player.play(task, saying(call, "21"))
        assert (answer.reward, answer.error) == (1, None)
        assert "Look behind a door." in player.prompts[0] and "coins: 21" in player.prompts[1]
        assert "bash" not in player.prompts[0]
        (answer,) = await player.play(task, saying("x" * (1990 - len(call)) + call))
        assert (answer.reward, answer.truncated, answer.error) == (0, True, None)

"""`rollout.command` with real processes and the real endpoint, and an engine that always says the same."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from areal_bus.config.load import default_config, load_config
from areal_bus.config.rollout import RolloutConfig
from areal_bus.data.dataset import DataSet
from areal_bus.engines.protocol import Completion
from areal_bus.events import Generate, Grade, Score
from areal_bus.rollout import notices
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.command.limits import CommandLimits
from areal_bus.rollout.command.scratch import scratch_home
from areal_bus.rollout.groups import roll_out
from areal_bus.rollout.sampler import Sampler
from areal_bus.rollout.services import open_rollout
from areal_bus.system.kept_command import kept_command
from tests.support.graders import running_pool
from tests.support.processes import until
from tests.support.runs import write_rows

pytestmark = pytest.mark.slow
AGENT = Path(__file__).parents[1] / "support" / "agent.py"
COMMAND = f"rollout.command={json.dumps([sys.executable, '-S', str(AGENT)])}"
HIDING = "import contextlib\nwith contextlib.suppress(RuntimeError): "


class Player:
    """It is the engine and the grader too."""

    def __init__(self, folder, model):
        self.folder, self.model, self.root = folder, model, folder / "scratches"
        self.graded, self.calls, self.failure = [], 0, None
        self.called, self.gate = asyncio.Event(), asyncio.Event()
        self.gate.set()

    def config(self, *settings):
        return default_config([COMMAND, f"rollout.scratch_root={self.root}", *settings])

    async def generate(self, prompt, sampling):
        self.calls, self.sampling = self.calls + 1, sampling
        self.called.set()
        await self.gate.wait()
        if self.failure:
            raise self.failure
        ids = [3, 5, 0][: sampling.max_new_tokens]  # "ac", and the end
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids))

    async def grade(self, request):
        self.graded.append(request)
        return Score(key=request.key, reward=1.0)

    @asynccontextmanager
    async def opened(self, config, grade=None):
        async with open_rollout(config) as rollout:
            self.services = rollout.services(self, Chat(self.model, config.data), 999, grade or self.grade)
            yield
            assert not list(self.root.glob("*/*/"))
        assert not list(self.root.iterdir())

    async def answers(self, does, count=1, lease="g0", **columns):
        row = {"question": "why", "answer": "42", "does": does, "notes": str(self.folder), **columns}
        task = DataSet(str(write_rows(self.folder / "rows.jsonl", [row])), self.services.config)[0]
        work = Generate(lease=lease, task=task, answers=count, evaluation=False)
        return (await roll_out(self.services, work)).group.answers

    async def play(self, does, *settings, **columns):
        async with self.opened(self.config(*settings)):
            (answer,) = await self.answers(does, **columns)
        return answer


@pytest.fixture
def player(tmp_path, tiny_model):
    return Player(tmp_path, tiny_model)


def noted_pids(folder):
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def survivors(folder):
    return list(filter(psutil.pid_exists, noted_pids(folder)))


async def test_a_command_gets_its_row_and_only_our_address_and_its_stdout_is_graded(player, monkeypatch):
    elsewhere = "OPENAI_API_BASE", "ANTHROPIC_API_URL", "OPENAI_PROXY", "AZURE_OPENAI_ENDPOINT"
    secrets = "OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "AREAL_BUS_KEY_FILE"
    for name in (*elsewhere, *secrets):
        monkeypatch.setenv(name, "inherited")
    monkeypatch.setenv("OPENAI_MODEL", "mine")
    monkeypatch.setenv("NO_PROXY", "intranet")
    monkeypatch.delenv("no_proxy", raising=False)
    does = "print(json.dumps([call(), row, dict(os.environ), os.getcwd()]))"
    settings = "data.system_prompt=be brief", "data.prompt_template={prompt}?"
    answer = await player.play(does, *settings, f"rollout.command_folder={player.folder}")
    (request,) = player.graded
    reply, row, variables, folder = json.loads(request.response)
    assert (answer.reward, answer.error, answer.ids.tolist()) == (1, None, [3, 5, 0])
    assert (reply, folder, request.response[-1]) == ("ac", str(player.folder), "]")
    assert row["messages"] == [{"role": "system", "content": "be brief"}, {"role": "user", "content": "why?"}]
    assert row["question"] == "why" and "answer" not in row
    assert json.loads(request.columns_json)["answer"] == "42"
    assert "inherited" not in variables.values() and variables["OPENAI_MODEL"] == "mine"
    assert variables["OPENAI_BASE_URL"] == variables["ANTHROPIC_BASE_URL"] + "/v1"
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_API_KEY"]
    assert variables["no_proxy"] == variables["NO_PROXY"] == "intranet,127.0.0.1,localhost"


async def test_a_command_does_not_inherit_the_judges_key(player, monkeypatch):
    for name in ("JUDGE_KEY", "OTHER_KEY"):
        monkeypatch.setenv(name, "inherited")
    does = "call(); print([name for name, value in os.environ.items() if value == 'inherited'])"
    await player.play(does, "reward.function=judge", "reward.judge.api_key_env=JUDGE_KEY")
    assert [request.response for request in player.graded] == ["['OTHER_KEY']"]


@pytest.mark.parametrize(
    ("does", "ending"),
    [
        ("call(); 1 / 0", "exited with status 1. Its stderr ends: ZeroDivisionError: division by zero"),
        ("call(); sys.stderr.write('x' * 9_000_000 + '\\nlast'); sys.exit(3)", "3. Its stderr ends: last"),
        ("call(); os.kill(os.getpid(), 9)", "was ended by signal 9 (Killed)."),
        (f"{HIDING}call(response_format={{'type': 'json_object'}})", "instead, or ask for a tool call."),
        (f"{HIDING}call(foo=1)\ncall(); sys.exit(3)", "rollout.command exited with status 3."),
        ("print(42)", "ended with no reply from the model to train on."),
        ("call([{'role': 'user', 'content': 'x' * 2000}])", "rollout.max_prompt_tokens is 1024."),
        ("call()\nwhile True: print('y' * 9999)", "printed more than 1048576 bytes to stdout."),
    ],
)
async def test_a_failure_costs_its_own_answer_which_keeps_the_end_of_stderr(player, does, ending):
    async with player.opened(player.config()):
        (bad,), (good,) = await asyncio.gather(player.answers(does), player.answers("call()", lease="g1"))
    assert bad.reward is None and bad.error.endswith(ending) and len(bad.error) < 5000
    assert (good.reward, good.error, len(player.graded)) == (1, None, 1)


@pytest.mark.parametrize("setting", ["command_timeout_s", "episode_timeout_s"])
async def test_a_command_that_hangs_is_stopped_and_its_stderr_is_kept(player, setting):
    command = """rollout.command=[sh, -c, 'echo stuck >&2; sleep 600']"""
    answer = await player.play("", command, f"rollout.{setting}=0.5", unread="x" * 500_000)
    assert f"0.5 s (rollout.{setting})" in answer.error and answer.error.endswith("stuck")


async def test_time_in_the_engine_does_not_count_towards_the_limit(player):
    now = 0.0
    limits = CommandLimits(player, RolloutConfig(command_timeout_s=10, episode_timeout_s=8), lambda: now)
    now += 4
    assert limits.time_left() == (4, "made no call for 8 s (rollout.episode_timeout_s)")
    player.gate.clear()
    call = asyncio.create_task(limits.generate(None, RolloutConfig()))
    await player.called.wait()
    now += 1000
    assert limits.time_left()[0] == 6
    player.gate.set()
    await call
    now += 6
    assert limits.time_left() == (0, "ran for 10 s (rollout.command_timeout_s)")


@pytest.mark.parametrize(
    ("does", "setting", "calls"),
    [
        ("while True: call()", "rollout.command_max_calls=3", 3),
        ("call(); call([{'role': 'user', 'content': 'x' * 99}])", "rollout.max_new_tokens=20", 1),
    ],
)
async def test_endless_calls_and_a_crash_on_overflow_are_truncated_answers(
    player, does, setting, calls, monkeypatch
):
    monkeypatch.setattr(notices, "_said", defaultdict(dict))
    answer = await player.play(does, setting)
    assert setting.partition("=")[0] in notices.recent_warnings()[0]
    assert (answer.truncated, answer.error, answer.reward) == (True, None, 1)
    assert (player.calls, player.graded[0].response) == (calls, "ac")


async def test_a_command_may_make_exactly_as_many_calls_as_the_limit(player):
    assert not (await player.play("call(); call()", "rollout.command_max_calls=2")).truncated


async def test_nothing_of_an_episode_stays_in_memory_even_if_the_engine_keeps_its_callback(player):
    def samplers():
        gc.collect()
        return sum(type(thing) is Sampler for thing in gc.get_objects())

    async with player.opened(player.config()):
        before = samplers()
        await player.answers("call(); call(n=2); call(foo=1)")
        assert player.sampling.episode_has_ended() and samplers() <= before


async def test_a_refusal_that_a_workflow_hides_is_in_its_answers_error_too(player):
    (file := player.folder / "hiding.py").write_text(
        "import aiohttp\n"
        "async def hide(episode):\n"
        "    async with aiohttp.ClientSession(headers={'x-api-key': episode.api_key}) as session:\n"
        "        await session.post(episode.base_url + '/responses', json={'input': 'a', 'foo': 1})\n"
        "    return 0\n"
    )
    player.root.mkdir()
    answer = await player.play("", "rollout.command=null", f"rollout.workflow={file}:hide")
    assert "refused: foo is not supported" in answer.error


async def test_an_engines_failure_stops_the_command_and_is_not_blamed_on_it(player):
    player.failure = RuntimeError("out of memory")
    with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="out of memory")):
        await player.play("leave_a_daemon()\ntry: call()\nfinally: hang()")
    assert not survivors(player.folder) and not player.graded


async def test_a_daemon_that_holds_the_pipes_is_gone_before_the_answer_is_graded(player):
    async def grade(request):
        return Score(
            key=request.key, reward=float(len(survivors(player.folder))), logged={"it/saw": request.response}
        )

    async with player.opened(player.config(), grade):
        (answer,) = await player.answers("leave_a_daemon(); print(call())")
    assert (answer.reward, answer.logged) == (0, {"it/saw": "ac"})


async def test_a_command_that_kills_its_own_process_group_leaves_no_daemon(player):
    answer = await player.play("leave_a_daemon(); call(); os.killpg(0, 9)")
    assert "signal 9" in answer.error and not survivors(player.folder)


async def test_a_revoked_group_lets_its_commands_clean_up_and_leaves_nothing(player):
    does = (
        "import signal; signal.signal(15, lambda *_: sys.exit(Path(row['notes'], 'cleaned').touch()))\n"
        "leave_a_daemon(); call()"
    )
    player.gate.clear()
    async with player.opened(player.config("rollout.command_concurrency=1")):
        group = asyncio.create_task(player.answers(does, count=3))
        await player.called.wait()
        group.cancel()
        await asyncio.wait([group])
        assert len(noted_pids(player.folder)) == 3 and not survivors(player.folder)  # those of one command
        assert (player.folder / "cleaned").exists()
        player.gate.set()
        assert (await player.answers("call()"))[0].reward == 1  # its place is free again


async def test_a_command_ends_even_if_its_keeper_is_killed(player):
    does = "Path(row['notes'], 'pids').write_text(str(os.getpid())); call(); os.kill(os.getppid(), 9); hang()"
    assert "signal 9" in (await player.play(does)).error
    until(lambda: not survivors(player.folder))


async def test_a_command_that_ignores_sigterm_is_killed(tmp_path):
    words = ["sh", "-c", "trap '' TERM; echo 12; sleep 600"]
    async with kept_command("/bin/sh", words, tmp_path, os.environ, b"", 1, 99) as command:
        await command.stdout.overflowed.wait()
    assert command.status == -signal.SIGKILL


async def test_commands_take_turns_in_the_order_of_their_groups(player):
    does = "sys.stdout = open(Path(row['notes'], 'log'), 'a', 1); print(row['id']); call(); print('end')"
    async with player.opened(player.config("rollout.command_concurrency=1")):
        await asyncio.gather(*(player.answers(does, count=2, lease=name, id=name) for name in "abc"))
    assert (player.folder / "log").read_text().split() == [
        word for name in "aabbcc" for word in (name, "end")
    ]


REWARDS = """
from pathlib import Path

def ours(response, scratch):
    return {"score": 1, "files": " ".join(sorted(path.name for path in Path(scratch).iterdir()))}
def trl(completions, scratch, completion_ids, **_):
    return [len(completion_ids[0]) * Path(scratch[0], "made").exists()]
def verl(solution_str, extra_info):
    return float(Path(extra_info["scratch"], "made").exists())
"""


async def test_rewards_read_a_fresh_scratch_folder_which_is_then_removed(player):
    (file := player.folder / "rewards.py").write_text(REWARDS)
    (kept := player.folder / "kept").mkdir()
    (kept / "file").touch()
    config = player.config(
        f"reward.function={json.dumps([f'{file}:{name}' for name in ('ours', 'trl', 'verl')])}"
    )
    does = (
        "call(); (scratch / 'made/deep').mkdir(parents=True); (scratch / 'made').chmod(0o500)\n"
        "(scratch / 'link').symlink_to(Path(row['notes'], 'kept'))"
    )
    async with running_pool(config) as pool, player.opened(config, pool.grade):
        answers = await player.answers(does, count=2, extra_info={"index": 0})
        (emptied,) = await player.answers("call(); scratch.rmdir()")
        row = json.dumps({"scratch": str(player.folder / "on another machine")})
        unseen = await pool.grade(Grade(key="", response="", columns_json=row))
    assert [answer.parts for answer in answers] == [{"ours": 1, "trl": 3, "verl": 1}] * 2
    assert [answer.logged["ours/files"] for answer in (*answers, emptied)] == ["link made", "link made", ""]
    assert "Set rollout.scratch_root" in unseen.error and (kept / "file").exists()


OWNER = """
import asyncio, json, os, sys
from pathlib import Path
from areal_bus.rollout.command.scratch import scratch_folder, scratch_home
from areal_bus.system.kept_command import kept_command

async def main(folder, agent):
    row = json.dumps({"notes": str(folder), "does": "leave_a_daemon(); print(12, flush=True); hang()"})
    async with scratch_home(folder / "root") as home, scratch_folder(home) as scratch:
        words, variables = [sys.executable, agent], {"AREAL_BUS_SCRATCH": str(scratch)}
        async with kept_command(words[0], words, folder, variables, row.encode(), 1, 99) as command:
            await command.stdout.overflowed.wait()
            print(scratch, flush=True)
            await asyncio.Future()

asyncio.run(main(Path(sys.argv[1]), sys.argv[2]))
"""


async def test_a_killed_owners_processes_end_and_the_next_one_removes_its_folders(tmp_path):
    owner = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OWNER, tmp_path, AGENT, stdout=subprocess.PIPE
    )
    try:
        scratch = Path((await owner.stdout.readline()).decode().strip())
        agent, _, daemon = noted_pids(tmp_path)
        async with scratch_home(tmp_path / "root"):
            assert scratch.is_dir()
    finally:
        owner.kill()
        await owner.wait()
    until(lambda: not psutil.pid_exists(agent) and not psutil.pid_exists(daemon))
    async with scratch_home(tmp_path / "root") as home:
        assert list(home.parent.iterdir()) == [home]


def test_a_run_trains_a_command_and_keeps_the_folder_where_it_began(run, command, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT.read_text())
    does = "leave_a_daemon(); print(call(max_tokens=4) + call(max_tokens=4))"
    write_rows(run.data, [{"question": f"{n}?", "does": does, "notes": str(tmp_path)} for n in range(9)])
    settings = "rollout.command=python agent.py", "rollout.group_size=2", "staleness.max=0", "train.steps=1"
    roles = run.finish(*settings, f"rollout.scratch_root={tmp_path / 'root'}")
    assert "rollout.command gets" in roles["controller"].err
    assert [(len(row["sequences"]), row["reward"] is None) for row in run.rollouts()] == [(2, False)] * 4
    assert not survivors(tmp_path) and not list((tmp_path / "root").iterdir())
    assert load_config(run.folder.config).rollout.working_folder == tmp_path != Path.cwd()

"""What a reward cannot do: return huge numbers, leave processes, fill the memory or the logs, or change."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from areal_bus import users_code
from areal_bus.config.load import default_config
from areal_bus.config.schema import RewardConfig
from areal_bus.errors import UserError
from areal_bus.events import Grade, Mark
from areal_bus.rewards.marks import LARGEST_REWARD, BadResult, mark_of, total
from areal_bus.rewards.pool import GraderPool
from areal_bus.rewards.printed import BYTES_AN_HOUR, PrintedText
from areal_bus.rewards.processes import GraderProcesses
from areal_bus.system.processes import python_module
from tests.support.graders import running_pool
from tests.support.processes import Call, alive, until
from tests.support.runs import read_rows, write_rows

UNRULY = """
import mmap, os, subprocess, sys, time
from pathlib import Path

def start_processes():
    ids = [subprocess.Popen(["sleep", "600"], start_new_session=own).pid for own in (False, True)]
    orphan = "setsid env -i sleep 600 >/dev/null & echo $!"
    ids.append(int(subprocess.check_output(orphan, shell=True)))
    if not (fork := os.fork()):  # it holds the grader's pipes
        os.setsid()
        time.sleep(600)
    ids.append(fork)
    with Path(__file__).with_name("ids").open("a") as file:
        print(*ids, file=file)

def score(response):
    if "start" in response:
        start_processes()
    if "fill" in response:
        held = b"x" * (400 << 20)
    if "delegate" in response:
        subprocess.run([sys.executable, "-c", "import time; held = b'x' * (400 << 20); time.sleep(600)"])
    if "reserve" in response:
        held = mmap.mmap(-1, 64 << 30, prot=0, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if "share" in response:
        held = b"x" * (60 << 20)
        for _ in range(6):
            os.fork() or time.sleep(600)
    if "linger" in response:
        time.sleep(0.5)
    if "print" in response:
        print("\\x1b[2J", "x" * (3 << 20))
    if "hang" in response:
        time.sleep(600)
    if "die" in response:
        os._exit(1)
    return 1
"""


@pytest.fixture
def unruly(tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY)
    return f"reward.function={tmp_path}/unruly.py:score"


def started(folder):
    """Those of the reward's processes that still run."""
    ids = until(lambda: (folder / "ids").exists() and (folder / "ids").read_text().split())
    return alive(process for process in psutil.process_iter() if str(process.pid) in ids)


async def grade(pool, response):
    return await pool.grade(Grade(key="", response=response, columns_json="{}"))


@pytest.mark.parametrize("value", [-sys.float_info.max, 1e39, 1e20, -1.01e15, 10**30])
def test_a_huge_score_or_accuracy_is_an_error_that_states_the_limit(value):
    for result in (value, {"score": value}, {"score": 1, "acc": value}):
        with pytest.raises(BadResult, match=r"limit of -1e\+15 to 1e\+15"):
            mark_of(result, {}, may_abstain=True)
    assert mark_of(-LARGEST_REWARD, {}, may_abstain=False).score == -1e15


@pytest.mark.parametrize("weights", [(1e308, 1e308), (1e308, -1e308), (2e15, -2e15), (6e14, 6e14)])
def test_so_is_a_huge_weighted_part_or_sum(weights):
    config = RewardConfig(function=dict(zip(("a.py:f", "a.py:g"), weights, strict=True)))
    score = total(config, "", {"f": Mark(score=1), "g": Mark(score=1)})
    assert score.reward is None and "limit of -1e+15 to 1e+15" in score.error


@pytest.mark.slow
def test_a_huge_value_costs_only_its_own_answer_in_a_group(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(completions, log_metric, **_):\n"
        "    log_metric('far', 1.7e308), log_metric('far', 1.7e308)\n"
        "    return list(map(float, completions))\n"
    )
    rows = [{"prompt": "why", "response": text} for text in ("1", str(-sys.float_info.max))]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    good, bad = read_rows(Call("grade", file, f"--reward={tmp_path}/mine.py:f").succeed())
    assert (good["reward"], bad["reward"]) == (1, None) and "beyond the limit" in bad["error"]


@pytest.mark.slow
async def test_a_rewards_processes_end_with_its_grader_its_timeout_and_its_pool(unruly, tmp_path):
    async with running_pool(default_config([unruly, "reward.timeout_s=3"])) as pool:
        for ending, words in {"die": "process died", "hang": "timeout_s"}.items():
            assert words in (await grade(pool, f"start, {ending}")).error
            assert (await grade(pool, "")).reward == 1 and not started(tmp_path)
        assert (await grade(pool, "start")).reward == 1 and len(started(tmp_path)) == 4
    assert not started(tmp_path)


@pytest.mark.slow
async def test_an_idle_graders_group_is_signalled_when_it_dies_and_not_once_its_id_may_be_anothers(
    monkeypatch,
):
    signalled = asyncio.Queue()
    monkeypatch.setattr(os, "killpg", lambda group, _: signalled.put_nowait(group))
    async with GraderProcesses(default_config([]), needs_sandbox=False).one() as keeper:
        keeper.terminate()
        assert await asyncio.wait_for(signalled.get(), 30) == keeper.pid
    assert signalled.empty()


def test_they_also_end_when_the_keeper_or_the_worker_is_killed(run, unruly, tmp_path):
    with (tmp_path / "unruly.py").open("a") as file:
        file.write("start_processes()\n")
    run.controller(unruly)
    worker = run.worker("reward", fork_graders=False)
    first = started(tmp_path)
    until(lambda: any(each.role == "reward" and each.ready for each in run.status().workers))
    (keeper,) = psutil.Process(worker.pid).children()
    keeper.kill()
    until(lambda: not alive(first))
    run.worker("generator")  # an idle grader is replaced when it gets work
    until(lambda: len(started(tmp_path)) == 4)
    below = worker.descendants()
    worker.kill()
    until(lambda: not alive(below))
    assert len(first) == 4 and len(below) == 6


def test_they_also_end_when_a_command_is_killed(command, unruly, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"response": "start, hang"}])
    grading = command("grade", rows, unruly, "reward.timeout_s=600")
    assert len(started(tmp_path)) == 4
    os.kill(grading.pid, signal.SIGKILL)
    until(lambda: not started(tmp_path))


@pytest.mark.slow
def test_a_reward_works_where_proc_is_of_another_namespace(unruly, tmp_path):
    # High ids, which the outer namespace is unlikely to be using.
    script = 'cd /proc/sys/kernel && echo $(($(cat pid_max) - 200)) > ns_last_pid && "$@"'
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child", "sh", "-c", script, "sh"]
    if subprocess.run(["env", *unshare, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this machine allows no namespaces")
    rows = write_rows(tmp_path / "rows.jsonl", [{"response": "linger"}])
    printed = subprocess.check_output(
        [*unshare, *python_module("areal_bus", "grade", rows, unruly)], text=True
    )
    assert read_rows(printed)[0]["reward"] == 1


@pytest.mark.slow
async def test_memory_is_limited_by_what_is_resident_in_the_grader_and_its_processes(unruly):
    async with running_pool(default_config([unruly, "reward.memory_mb=300", "reward.timeout_s=99"])) as pool:
        for response in ("fill, hang", "delegate"):
            assert "more memory than reward.memory_mb = 300" in (await grade(pool, response)).error
        assert (await grade(pool, "reserve, linger")).reward == 1
        assert (await grade(pool, "share, linger")).reward == 1


@pytest.mark.slow
async def test_a_reward_that_is_too_large_to_load_names_the_limit(unruly, tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY + "score('fill, hang')")
    with pytest.raises(ExceptionGroup) as failure:
        await GraderPool(default_config([unruly, "reward.memory_mb=200"]), False, 1).run()
    assert failure.group_contains(UserError, match="reward.memory_mb = 200. Raise")


@pytest.mark.slow
async def test_what_rewards_print_is_limited_and_escaped_across_graders(unruly, capfd):
    async with running_pool(default_config([unruly])) as pool:
        scores = await asyncio.gather(grade(pool, "print, die"), grade(pool, "print"))
    printed = capfd.readouterr().err
    assert [score.reward for score in scores] == [None, 1]
    assert printed.startswith("\\x1b[2J xxx") and printed.count("is left out") == 1
    assert BYTES_AN_HOUR < len(printed) < BYTES_AN_HOUR + 200


def test_each_hour_has_its_own_allowance():
    now = [0]
    printed = PrintedText(lambda: now[0])
    assert len(printed.allowed("x" * BYTES_AN_HOUR)) == BYTES_AN_HOUR
    assert "left out" in printed.allowed("more") and not printed.allowed("more")
    now[0] = 3600
    assert printed.allowed("more") == "more"


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.slow
@pytest.mark.parametrize("package", [{}, {"own/__init__.py": ""}], ids=["file", "package"])
async def test_a_new_grader_runs_the_code_as_it_was(tmp_path, package):
    mine = (
        "import os, sys, near\n"
        f"sys.path.append({json.dumps(str(tmp_path / 'elsewhere'))})\n"
        "import far\n"
        "def score(response):\n"
        "    import late, gone\n"
        "    return os._exit(1) if response else 1 + near.N + far.N + late.N + gone.N\n"
    )
    helpers = dict.fromkeys(["own/near.py", "own/late.py", "own/gone.py", "elsewhere/far.py"], "N = 1")
    write_files(tmp_path, {"own/mine.py": mine, **helpers, **package})
    async with running_pool(default_config([f"reward.function={tmp_path}/own/mine.py:score"])) as pool:
        await pool.ready.wait()
        write_files(tmp_path, {"own/mine.py": "half an edit", **dict.fromkeys(helpers, "N = 100")})
        (tmp_path / "own/gone.py").unlink()
        assert [(await grade(pool, response)).reward for response in ("", "die", "")] == [5, None, 5]


@pytest.mark.slow
async def test_a_reward_can_write_a_module_and_reload_it(tmp_path):
    mine = (
        "import importlib, pathlib, candidate\n"
        "def score(response):\n"
        "    pathlib.Path(candidate.__file__).write_text(response)\n"
        "    return importlib.reload(candidate).N\n"
    )
    write_files(tmp_path, {"mine.py": mine, "candidate.py": "N = 0"})
    async with running_pool(default_config([f"reward.function={tmp_path}/mine.py:score"])) as pool:
        assert (await grade(pool, "N = 42")).reward == 42


def test_the_fingerprint_covers_each_helper_and_nothing_else(tmp_path):
    helpers = {
        "own/__init__.py": "",
        "own/near.py": "def late():\n    from .inner import deep",
        "own/inner/__init__.py": "",
        "own/inner/deep.py": "from .. import mine",
        "own/starred.py": "",
        "own/by_name.py": "",
        "top.py": "",
    }
    others = {"own/unused.py": "", "own/json.py": ""}
    mine = (
        "import json, numpy, areal_bus, near, top\nfrom .starred import *\nimportlib.import_module('by_name')"
    )
    write_files(tmp_path, {"own/mine.py": mine, **helpers, **others})
    config = default_config([f"reward.function={tmp_path}/own/mine.py:score"])
    for name, text in (helpers | others).items():
        before = users_code.fingerprint(config, "reward")
        write_files(tmp_path, {name: f"{text}\n# edited"})
        assert (users_code.fingerprint(config, "reward") != before) == (name in helpers), name

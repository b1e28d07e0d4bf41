"""Async rewards: many calls in flight, and none that pays for another's fault."""

import asyncio
import functools
import json
import re
from collections import Counter
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from areal_bus_roles.reward import RewardWorker

from areal_bus.config.load import default_config
from areal_bus.events import Grade
from areal_bus.rewards.in_process import InProcessGrader
from areal_bus.rewards.pool import GraderPool
from areal_bus.rewards.signatures import is_async
from areal_bus.system.meter import Meter
from tests.support.graders import running_pool
from tests.support.processes import alive, until
from tests.support.runs import read_rows, write_rows

REWARDS = """
import asyncio, functools, os, re, signal, subprocess, threading, time
from pathlib import Path

LOG, loops, threads = Path(__file__).with_name("log"), set(), threading.Barrier(40)
gates = {"lock": asyncio.Lock(), "semaphore": asyncio.Semaphore(1)}

async def hold(gate, seconds):
    async with gates[gate]:
        await asyncio.sleep(seconds)

def note(word):
    with LOG.open("a") as file:
        print(word, os.getpid(), file=file)

def count(word):
    return LOG.read_text().split().count(word)

async def until(word, times=1):
    while count(word) < times:
        await asyncio.sleep(0.02)

async def act(response):
    "Each word of the response is something to do."
    loops.add(asyncio.get_running_loop())
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as math_verify does, which needs the main thread
    for word in response.split():
        match word.split(":"):
            case "note", name: note(name)
            case "until", name, times: await until(name, int(times))
            case "block_until", name, times:
                while count(name) < int(times):
                    time.sleep(0.02)
            case "pause", seconds: await asyncio.sleep(float(seconds))
            case "block", seconds: time.sleep(float(seconds))
            case "own_limit", name: await asyncio.wait_for(until(name), 1)
            case "hold", gate, seconds: await asyncio.gather(hold(gate, float(seconds)))
            case ["keep_the_lock"]: await gates["lock"].acquire()
            case ["thread"]: await asyncio.to_thread(threads.wait)
            case ["hold_the_gil"]: re.match("(a+)+$", "a" * 99 + "b")
            case ["die"]: os._exit(1)
            case ["die_later"]: threading.Timer(0.05, os._exit, [1]).start()
            case ["fill"]: held = b"x" * (400 << 20)
            case ["spawn"]: note(subprocess.Popen(["sleep", "600"]).pid)
            case ["stay_in_the_first_grader"]:
                await asyncio.sleep(600 * (LOG.read_text().split()[1] == str(os.getpid())))
            case ["cancel"]: raise asyncio.CancelledError
            case ["swallow"]:
                while True:
                    try:
                        await asyncio.sleep(600)
                    except asyncio.CancelledError:
                        note("swallowed")
    return len(loops)

class Grouped:
    async def __call__(self, completions, **_):
        return [await act(completions[0]) * len(completions)] * len(completions)

grouped = Grouped()

def plain(response):
    if "slow" in response:
        while count("finished") < 8:
            time.sleep(0.02)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return asyncio.run(asyncio.sleep(0, 10))

@functools.wraps(act)
def made_plain(response):
    return asyncio.run(asyncio.sleep(0, 100))
"""


@pytest.fixture
def graders(tmp_path):
    (tmp_path / "mine.py").write_text(f"{REWARDS}# {tmp_path}")  # or this process would import it only once
    (tmp_path / "log").touch()

    @asynccontextmanager
    async def running(*names, kind=GraderPool, others=(), **settings):
        function = [name if name == "math" else f"{tmp_path}/mine.py:{name}" for name in names]
        settings = {"function": function, "processes": 1, "timeout_s": 60} | settings
        pool = kind(default_config([f"reward={json.dumps(settings)}", *others]), needs_sandbox=False)
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(pool.run())
            yield pool
            task.cancel()

    return running


def request(response, **fields):
    return Grade(key="", response=response, columns_json='{"answer": "7"}', **fields)


async def outcomes(pool, *responses):
    scores = await asyncio.gather(*(pool.grade(request(response)) for response in responses))
    return [score.error or score.reward for score in scores]


def noted(folder, word):
    """The process of each call that noted this word."""
    lines = map(str.split, (folder / "log").read_text().splitlines())
    return [int(pid) for first, pid in lines if first == word]


def test_an_async_reward_is_known_through_partials_objects_and_decorators():
    async def later(response): ...

    class Later:
        async def __call__(self, response): ...

    decorated = functools.wraps(later)(lambda response: later(response))
    assert all(map(is_async, [later, Later(), functools.partial(Later()), decorated, Later().__call__]))
    assert not any(map(is_async, [len, lambda response: 1, functools.partial(len), Later]))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "processes"), [(GraderPool, 1), (GraderPool, 3), (InProcessGrader, 1)])
async def test_as_many_calls_as_the_concurrency_are_in_flight_and_no_more(graders, tmp_path, kind, processes):
    async with graders("act", kind=kind, processes=processes) as pool:
        assert await outcomes(pool, *["note:in until:in:64 pause:0.1 note:out"] * 100) == [1] * 100
    words = (tmp_path / "log").read_text().split()[::2]
    assert max(words[:end].count("in") - words[:end].count("out") for end in range(len(words))) == 64


@pytest.mark.slow
async def test_calls_do_not_wait_for_one_anothers_threads(graders):
    async with graders("act") as pool:
        assert await outcomes(pool, *["thread"] * 40) == [1] * 40


@pytest.mark.slow
async def test_groups_are_in_flight_together_beside_plain_and_built_in_rewards(graders):
    async with graders("math", "grouped", "plain", "made_plain") as pool:
        group = [request("note:in until:in:8 \\boxed{7}"), request("\\boxed{8}")]
        for scores in await asyncio.gather(*(pool.grade_group(group) for _ in range(8))):
            assert [score.reward for score in scores] == [113, 112]
            assert scores[0].parts == {"math": 1, "grouped": 2, "plain": 10, "made_plain": 100}
        assert [info.name for info in await pool.describe("{}")] == ["grouped", "plain", "made_plain"]


@pytest.mark.slow
async def test_a_plain_reward_that_takes_its_time_holds_up_no_async_call(graders):
    async with graders("plain", "act") as pool:
        assert await outcomes(pool, *["slow note:in until:in:8 note:finished"] * 8) == [11] * 8
        assert "CancelledError" in (await outcomes(pool, "cancel"))[0]


@pytest.mark.slow
async def test_a_time_out_costs_only_its_call_and_what_that_left_behind_is_ended(graders, tmp_path):
    late = "grading took over reward.timeout_s = 1 s"
    async with graders("act", timeout_s=1) as pool:
        assert await outcomes(pool, "note:in pause:600") == [late]
        stubborn = asyncio.create_task(outcomes(pool, "spawn swallow"))
        served = 0
        while not noted(tmp_path, "swallowed"):
            assert await outcomes(pool, "note:in pause:0.2") == [1]
            served += 1
        assert await stubborn == [f"{late}. If its calls wait for one another, lower reward.concurrency."]
        assert Counter(noted(tmp_path, "in")).most_common()[0][1] == 1 + served  # once each, in one process
        child = next(word for word in (tmp_path / "log").read_text().split()[::2] if word.isdigit())
        await asyncio.to_thread(
            until, lambda: not alive(p for p in psutil.process_iter() if p.pid == int(child))
        )
        assert await outcomes(pool, "") == [1]


@pytest.mark.slow
async def test_time_behind_a_call_that_blocks_counts_against_no_other(graders):
    async with graders("act", timeout_s=2) as pool:
        assert await outcomes(pool, *["note:in until:in:5 block:0.5 pause:0.01"] * 5) == [1] * 5
        # Nor does it where the reward sets a limit of its own.
        assert await outcomes(pool, "own_limit:go", "block:1.1 pause:0.1 note:go") == [1, 1]


@pytest.mark.slow
async def test_queueing_for_the_rewards_own_lock_is_free_unless_it_is_never_released(graders):
    async with graders("act", timeout_s=0.5) as pool:
        calls = ["hold:lock:0.1", "hold:semaphore:0.1"] * 8
        hung, *others = await outcomes(pool, "hold:lock:600", *calls)
        assert "timeout_s" in hung and others == [1] * 16
        first, stuck = await outcomes(pool, "keep_the_lock", "hold:lock:0")
        assert first == 1 and "timeout_s" in stuck


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "pause:0.1"])
async def test_calls_that_block_are_shared_by_the_processes(graders, tmp_path, first):
    async with graders("act", processes=2) as pool:
        assert await outcomes(pool, *[f"{first} note:in block_until:in:2"] * 4) == [1] * 4
    assert len(set(noted(tmp_path, "in"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("hold_the_gil", "timeout_s"),
        ("die", "process died"),
        ("die_later pause:600", "process died"),
        ("fill pause:600", "memory_mb = 300"),
    ],
)
async def test_a_call_that_breaks_its_grader_fails_no_other(graders, tmp_path, fault, words):
    async with graders("act", timeout_s=2 if words == "timeout_s" else 60, memory_mb=300) as pool:
        others = ["note:in stay_in_the_first_grader"] * 3
        guilty, *innocent = await outcomes(pool, f"until:in:3 {fault}", *others)
    assert words in guilty and innocent == [1] * 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GraderPool, InProcessGrader])
async def test_each_source_is_graded_with_its_own_rewards(graders, tmp_path, kind):
    mine = f"{tmp_path}/mine.py"
    rewards = {"a": {f"{mine}:act": 3}, "b": {f"{mine}:grouped": 5, f"{mine}:plain": 1}}
    mix = {name: {"path": "builtin:x", "reward": {"function": own}} for name, own in rewards.items()}
    async with graders("plain", kind=kind, others=[f"data.train={json.dumps(mix)}"]) as pool:
        for source, reward in {"": 10, "a": 3, "b": 20}.items():
            scores = await pool.grade_group([request("", task_source=source)] * 2)
            assert [score.reward for score in scores] == [reward] * 2
        assert [info.name for info in await pool.describe("{}", "a")] == ["act"]
        assert 'no source "c"' in (await pool.grade(request("", task_source="c"))).error


def test_grade_has_the_calls_of_a_whole_file_in_flight(command, graders, tmp_path):
    rows = [{"prompt": str(number), "response": "note:in until:in:64"} for number in range(64)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    graded = command("grade", file, f"--reward={tmp_path}/mine.py:act", "reward.timeout_s=60").succeed()
    assert [row["reward"] for row in read_rows(graded)] == [1] * 64


def test_a_worker_offers_its_concurrency_to_the_controller(run, graders, tmp_path):
    run.controller(f"reward.function={tmp_path}/mine.py:act", "reward.concurrency=200", "reward.processes=1")
    run.worker("reward")
    (worker,) = until(lambda: [worker for worker in run.status().workers if worker.capacity and worker.ready])
    assert worker.capacity == 204


@pytest.mark.slow
async def test_the_manuals_async_reward_shares_its_client_among_calls(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/own-rewards.md").read_text()
    (tmp_path / "checked.py").write_text(re.search(r"(?s)```python\n(# checked.py.*?)```", page)[1])
    everyone = asyncio.Barrier(8)

    async def check(asked):
        await everyone.wait()
        body = await asked.json()
        return web.json_response({"score": body["response"] == body["reference"]})

    app = web.Application()
    app.router.add_post("/check", check)
    async with TestServer(app, host="127.0.0.1") as server:
        monkeypatch.setenv("CHECKER_URL", str(server.make_url("")))
        config = default_config([f"reward.function={tmp_path}/checked.py:checked", "reward.timeout_s=60"])
        async with running_pool(config) as pool:
            for _ in range(2):
                assert await outcomes(pool, *"78" * 4) == [1, 0] * 4


def test_a_worker_is_as_busy_as_its_calls_in_flight_and_fully_if_answers_wait():
    now = [0]
    link = SimpleNamespace(config=default_config([]), welcome=SimpleNamespace(needs_sandbox=False))
    link.meter, link.request = Meter(lambda: now[0]), None
    worker = RewardWorker(link)
    worker.pool, worker.leases = SimpleNamespace(concurrency=64, is_full=False), set(range(16))
    with ExitStack() as calls:
        for _ in worker.leases:
            calls.enter_context(link.meter.doing("grading"))
        for is_full, busy_s in ((False, 0.25), (True, 1.25)):
            worker.pool.is_full = is_full
            worker.set_the_meter()
            now[0] += 1
            assert link.meter.read()["grading"] == busy_s

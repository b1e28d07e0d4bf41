"""A workflow that hangs, exits or blocks costs its own answer. In this process, with a scripted engine."""

import asyncio
import contextvars
import itertools
import json
import sys
import threading
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from unittest.mock import Mock

import pytest
import uvloop
from structlog.testing import capture_logs

from areal_bus.config.load import default_config
from areal_bus.engines.protocol import Completion, NotFinite
from areal_bus.errors import RunFailed
from areal_bus.events import Generate, Heartbeat, Score
from areal_bus.observe.progress import Progress
from areal_bus.records import Task
from areal_bus.rollout import sampler
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.groups import roll_out
from areal_bus.rollout.stuck import blocking, thread_pool, watchdog
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.rollout.workflows import open_workflow
from areal_bus.schedule.workers import Worker, Workers
from areal_bus.store.folder import RunFolder
from tests.support.stuck_workflows import WAYS, as_its_row_says, line_of, swallows_everything

LIMIT_S = 0.4
CONFIG = default_config(
    [
        "rollout={workflow: 'my.py:own', max_new_tokens: 99}",
        f"rollout.episode_timeout_s={LIMIT_S}",
        f"bus={{heartbeat_s: 0.1, stall_s: {2 * LIMIT_S}}}",
    ]
)
pytestmark = pytest.mark.filterwarnings("ignore:Exception ignored in.*coroutine object swallows_everything")


class Host:
    """Stands for a generator. Its engine and its grader each take `wait_s`."""

    def __init__(self, chat):
        self.watchdog, self.wait_s, self.failure = Watchdog(CONFIG), 0, None
        self.services = RolloutServices(CONFIG, self, chat, None, 999, self.grade, watchdog=self.watchdog)

    async def generate(self, prompt, sampling):
        await asyncio.sleep(self.wait_s)
        if self.failure:
            raise self.failure
        return Completion([9, min(sampling.stop_ids)], [-1.0, -1.0], [0, 0])

    async def grade(self, request):
        await asyncio.sleep(self.wait_s)
        return Score(key=request.key, reward=1.0)

    async def answers(self, workflow, count=1, lease="g0.0", **row):
        task = Task(row=7, prompt_json='"why"', columns_json=json.dumps(row))
        work = Generate(lease=lease, task=task, answers=count, evaluation=False)
        return (await roll_out(replace(self.services, workflow=workflow), work)).group.answers

    async def play(self, *arguments, **options):
        async with self.watchdog.running():
            return await self.answers(*arguments, **options)


@pytest.fixture(scope="module")
def chat(tiny_model):
    return Chat(tiny_model, CONFIG.data)


@pytest.fixture
def host(chat, monkeypatch):
    monkeypatch.setattr(blocking, "_PATIENCE_S", 0.2)
    monkeypatch.setattr(blocking, "exit_now", lambda *_: None)  # a slow machine must not end pytest
    monkeypatch.setattr(watchdog, "_LAST_TASKS_S", 0.1)
    return Host(chat)


@pytest.mark.parametrize("way", WAYS)
async def test_it_costs_one_answer_whose_error_says_why_and_where(host, way):
    async with host.watchdog.running():
        (lost, *others), next_group = await asyncio.gather(
            host.answers(as_its_row_says, 3, way=way), host.answers(as_its_row_says, 2, "g1.0")
        )
    summary = lost.error.splitlines()[-1]
    assert lost.reward is None and summary.startswith(f"episode g0.0/0 (row 7) was given up: it {WAYS[way]}")
    assert line_of(way) in summary
    assert [(answer.reward, answer.error) for answer in (*others, *next_group)] == [(1, None)] * 4
    (warning,) = host.watchdog.warnings()
    assert warning.startswith(summary)
    await asyncio.sleep(0.01)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_waiting_for_the_engine_or_a_grader_does_not_count_and_each_reply_is_progress(host):
    async def slow(episode):
        await asyncio.sleep(0.4 * LIMIT_S)
        response = await asyncio.wait_for(episode.generate(), 99)
        await asyncio.sleep(0.4 * LIMIT_S)
        reward = await episode.grade(response)
        await asyncio.sleep(0.4 * LIMIT_S)
        return reward

    host.wait_s = 1.2 * LIMIT_S
    (answer,) = await host.play(slow)
    assert (answer.reward, answer.error) == (1, None) and not host.watchdog.warnings()


async def test_time_in_which_another_episode_blocks_the_loop_does_not_count(host):
    waiting = asyncio.Event()

    async def one_blocks(episode):
        await episode.generate()
        if episode._name.endswith("/0"):
            await waiting.wait()
            time.sleep(9999)
        waiting.set()
        for _ in range(3):
            await asyncio.sleep(0.01)
        return 1

    assert [answer.reward for answer in await host.play(one_blocks, 2)] == [None, 1]


@pytest.mark.parametrize("kind", [asyncio.Lock, asyncio.Semaphore])
async def test_a_long_queue_for_a_shared_lock_loses_only_the_episodes_that_hang_with_it(host, kind):
    lock, turns = kind(), itertools.count()

    async def tool():
        async with lock:
            await (asyncio.Future() if next(turns) < 3 else asyncio.sleep(0.1 * LIMIT_S))

    async def queueing(episode):
        await episode.generate()
        await (tool() if kind is asyncio.Lock else asyncio.gather(tool()))
        return 1

    assert [answer.reward for answer in await host.play(queueing, 6)] == [None] * 3 + [1] * 3


def test_calls_that_hang_in_threads_hold_up_neither_later_calls_nor_the_end(host):
    turns, release, returned = itertools.count(), threading.Event(), []

    def tool():
        if next(turns) < thread_pool.PLACES:
            returned.append(release.wait(30))
        return 1

    async def calls_a_tool(episode):
        await episode.generate()
        return await asyncio.to_thread(tool)

    try:
        answers = uvloop.run(host.play(calls_a_tool, thread_pool.PLACES + 3))
        assert sum(answer.reward == 1 for answer in answers) == 3 and not returned
    finally:
        release.set()


async def test_grading_again_and_again_is_not_progress_for_ever(host, monkeypatch):
    async def never_content(episode):
        response = await episode.generate()
        while await episode.grade(response) < 2:
            pass

    monkeypatch.setattr(sampler, "_MOST_CALLS_WITHOUT_A_TOKEN", 10)
    (answer,) = await host.play(never_content)
    assert "made no progress" in answer.error and "in never_content" in answer.error


async def test_a_stuck_episode_is_named_and_one_that_was_given_up_is_forgotten_in_the_end(host, monkeypatch):
    async with host.watchdog.running():
        playing = asyncio.create_task(host.answers(as_its_row_says, way="awaits_for_ever"))
        while not (warnings := host.watchdog.warnings()):
            await asyncio.sleep(0)
        await playing
    assert warnings[0].startswith("episode g0.0/0 (row 7) has made no progress for")
    assert line_of("awaits_for_ever") in warnings[0] and "rollout.episode_timeout_s" in warnings[0]
    assert "was given up" in host.watchdog.warnings()[0]
    monkeypatch.setattr(watchdog, "REMEMBERED_S", 0)
    assert not host.watchdog.warnings()


async def test_train_prints_an_episode_once_when_it_is_given_up_and_not_its_countdown(host, tmp_path, capsys):
    progress = Progress(RunFolder(tmp_path), steps=1)
    playing = asyncio.create_task(host.play(as_its_row_says, way="awaits_for_ever"))
    while not playing.done():
        await asyncio.sleep(0.01)
        progress.update(Mock(warnings=host.watchdog.warnings(), version=0, split=None))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: episode g0.0/0 (row 7) was given up")


async def test_train_prints_nothing_of_many_episodes_that_may_only_be_slow(host, tmp_path, capsys):
    async def waits(episode):
        await asyncio.Future()

    playing = asyncio.create_task(host.play(waits, 5))
    while len(warnings := host.watchdog.warnings()) < 4:
        await asyncio.sleep(0)
    playing.cancel()
    await asyncio.wait([playing])
    Progress(RunFolder(tmp_path), steps=1).update(Mock(warnings=warnings, version=0, split=None))
    assert "more of its episodes" in warnings[-1] and not capsys.readouterr().err


@pytest.mark.parametrize("swallows", [False, True])
async def test_a_revoked_group_cleans_up_and_ends_and_nobody_is_blamed(host, swallows):
    started, cleaned = asyncio.Event(), []

    async def revoked(episode):
        try:
            started.set()
            await (swallows_everything(episode) if swallows else asyncio.Future())
        finally:
            if not swallows:
                await asyncio.sleep(0.01)
            cleaned.append(True)

    host.watchdog._config = CONFIG.model_copy(
        update={
            "rollout": CONFIG.rollout.model_copy(update={"episode_timeout_s": LIMIT_S if swallows else 99})
        }
    )
    playing = asyncio.create_task(host.play(revoked))
    await started.wait()
    playing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await playing
    assert cleaned and (swallows or not host.watchdog.warnings())


async def test_a_task_that_one_episode_starts_for_all_outlives_it_but_not_the_process(host):
    requests, server = asyncio.Queue(), []

    async def serve():
        while True:
            with suppress(asyncio.CancelledError):
                (await requests.get()).set_result(1)

    async def sharing(episode):
        await episode.generate()
        if not server:
            server.append(asyncio.create_task(serve()))
            await asyncio.Future()
        requests.put_nowait(reply := asyncio.Future())
        return await reply

    async with host.watchdog.running():
        assert [(await host.answers(sharing))[0].reward for _ in range(2)] == [None, 1]
    await asyncio.wait(server)


async def test_a_task_that_exits_after_its_episode_has_ended_is_only_reported(host):
    go, left = asyncio.Event(), []

    async def late():
        await go.wait()
        raise SystemExit(5)

    async def leaves_a_task(episode):
        left.append(asyncio.create_task(late()))
        return await episode.grade(await episode.generate())

    async with host.watchdog.running():
        (answer,) = await host.answers(leaves_a_task)
        go.set()
        await asyncio.gather(*left, return_exceptions=True)
    assert answer.reward == 1 and "left running called sys.exit(5)" in host.watchdog.warnings()[0]


@pytest.mark.parametrize("hidden", [False, True])
async def test_the_engines_failure_is_never_the_workflows(host, hidden):
    async def workflow(episode):
        await asyncio.gather(episode.generate(), return_exceptions=hidden)
        return 1

    host.failure = NotFinite(3)
    with pytest.raises(ExceptionGroup) as raised:
        await host.play(workflow)
    assert raised.value.exceptions == (host.failure,) and not host.watchdog.warnings()


async def test_a_reward_too_large_to_train_on_costs_its_answer(host):
    async def huge(episode):
        await episode.generate()
        return -sys.float_info.max

    (answer,) = await host.play(huge)
    assert answer.reward is None and "beyond the limit" in answer.error


def test_a_blocked_generator_keeps_the_leases_that_it_has_not_read_of():
    now = [0.0]
    workers = Workers(lambda: now[0], lease_s=3, stall_s=9)
    workers.join(worker := Worker("one", "generator"))
    workers.grant(worker, "unread", "its work", 1)
    for blocked, expired in ((True, []), (False, ["its work"])):
        now[0] += 20
        workers.hear("one", Heartbeat(blocked=blocked))
        assert workers.expire() == expired


WITH_SET_UP = """
import asyncio, sys, time
{}
class Served:
    async def __call__(self, episode): ...
    async def __aenter__(self):
        {}
    async def __aexit__(self, *_):
        {}
served = Served()
"""
MISHAPS = {
    "sys.exit(0)": "called sys.exit",
    "await asyncio.Future()": "made no progress",
    "time.sleep(9999)": "blocked the event loop",
}


def opened(host, tmp_path, top="", enter="pass", leave="pass"):
    (file := tmp_path / "served.py").write_text(WITH_SET_UP.format(top, enter, leave) + f"# {tmp_path}")
    return open_workflow(f"{file}:served", host.watchdog)


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_a_set_up_that_exits_or_hangs_is_an_error_that_names_its_line(host, tmp_path, mishap):
    with pytest.raises(
        RunFailed, match=f"set-up was given up: it {MISHAPS[mishap]}.*served.py:7 in __aenter__"
    ):
        async with opened(host, tmp_path, enter=mishap):
            pytest.fail("it was set up")


async def test_a_file_that_exits_as_it_is_imported_is_an_error(host, tmp_path):
    with pytest.raises(Exception, match=r"served\.py.*(SystemExit|<module>)"):
        async with opened(host, tmp_path, top="sys.exit(0)"):
            pytest.fail("it was set up")


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_a_tear_down_that_exits_or_hangs_is_logged_and_the_process_goes_on_ending(
    host, tmp_path, mishap
):
    async def generator():
        async with opened(host, tmp_path, leave=mishap):
            asyncio.current_task().cancel()
            await asyncio.Future()

    with capture_logs() as lines:
        await asyncio.wait([task := asyncio.create_task(generator())])
    assert task.cancelled() and f"tear-down was given up: it {MISHAPS[mishap]}" in lines[0]["event"]


async def test_set_up_and_tear_down_share_a_task_and_episodes_see_what_it_set(host, monkeypatch):
    """Clients that are built on anyio, such as MCP's, need the first."""
    anyio, token = pytest.importorskip("anyio"), contextvars.ContextVar("token")

    @asynccontextmanager
    async def connection():
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            token.set(0.5)
            yield
            group.cancel_scope.cancel()

    class Connected:
        async def __aenter__(self):
            self.connection = connection()
            await self.connection.__aenter__()

        async def __aexit__(self, *error):
            await self.connection.__aexit__(*error)

        async def __call__(self, episode):
            await episode.generate()
            with anyio.move_on_after(0.01):
                async with anyio.create_task_group() as group:
                    group.start_soon(anyio.sleep_forever)
            return token.get()

    monkeypatch.setattr("areal_bus.users_code.load", lambda *_: Connected())
    async with open_workflow("my.py:own", host.watchdog) as workflow:
        assert [answer.reward for answer in await host.answers(workflow, 2)] == [0.5, 0.5]
    assert not host.watchdog.warnings()

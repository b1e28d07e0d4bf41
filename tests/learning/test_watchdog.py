"""What the trainer's watchdog takes for a hang. Its heartbeats are counted, so no test depends on speed."""

import asyncio
import itertools
import sys
import threading
from contextlib import ExitStack

import pytest

from areal_bus.config.load import default_config
from areal_bus.errors import RunFailed
from areal_bus.learning.threads import Threads
from areal_bus.learning.watchdog import Watchdog
from areal_bus.system.data_flow import DataFlow

BEATS = 100


async def verdict(each_beat, leaving=False):
    """The watchdog's error, or None if it has let five times `bus.stall_s` pass."""
    config = default_config(["bus={heartbeat_s: 0.002, stall_s: 0.04}", "recovery.stop_timeout_s=0.02"])
    beats, done = itertools.count(), asyncio.Event()

    def is_leaving():  # asked once in each heartbeat
        each_beat(watchdog)
        if next(beats) == BEATS:
            done.set()
        return leaving

    watchdog = Watchdog(config, is_leaving)
    tasks = [asyncio.create_task(watchdog.run()), asyncio.create_task(done.wait())]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    found, _ = await asyncio.gather(*tasks, return_exceptions=True)
    return str(found) if isinstance(found, RunFailed) else None


async def test_no_progress_is_a_hang_and_prints_the_stacks(capfd):
    said = []
    assert "no progress for bus.stall_s = 0.04 s" in await verdict(lambda dog: said.append(dog.warnings()))
    assert not said[0] and "has made no progress" in said[-1][0]
    assert "most recent call first" in capfd.readouterr().err


@pytest.mark.parametrize("leaving", [False, True])
async def test_slow_progress_is_no_hang(leaving):
    turns = itertools.count()
    assert not await verdict(lambda watchdog: next(turns) % 8 or watchdog.advance(), leaving)


async def test_waiting_for_the_controller_is_no_hang_unless_the_rank_was_told_to_end():
    with ExitStack() as stack:
        assert not await verdict(lambda watchdog: stack.enter_context(watchdog.waiting()))
        found = await verdict(lambda watchdog: stack.enter_context(watchdog.waiting()), leaving=True)
    assert "recovery.stop_timeout_s" in found


def test_bytes_are_progress_and_sleeping_is_not(tmp_path):
    flow, turn = DataFlow(), threading.Barrier(2)

    def write_twice():
        with flow.in_this_thread():
            for _ in range(2):
                (tmp_path / "file").write_bytes(b"x")
                turn.wait(), turn.wait()

    assert not flow.has_moved()
    threading.Thread(target=write_twice, daemon=True).start()
    for _ in range(2):
        turn.wait()
        assert flow.has_moved() and not all(flow.has_moved() for _ in range(3))
        turn.wait()


async def test_a_librarys_wrapper_around_exit_is_not_named_in_place_of_the_users_line():
    def exit(code):
        raise SystemExit(code)

    def loss():
        exit(0)

    with pytest.raises(RunFailed, match=f":{loss.__code__.co_firstlineno + 1} called"):
        await Threads(None, None).compute(loss)


async def test_a_users_function_that_exits_is_a_crash_that_names_its_line():
    with pytest.raises(RunFailed, match=r"test_watchdog.py:\d+ called sys.exit\(0\)"):
        await Threads(None, None).compute(lambda: sys.exit(0))

"""A real controller under low limits on open files and on memory."""

import asyncio
import resource

import pytest

from areal_bus import UserError, events
from areal_bus.bus.keys import read_key
from areal_bus.bus.link import Link
from areal_bus.bus.open_files import FILES_PER_WORKER, OWN_FILES, raise_file_limit
from areal_bus.bus.queries import ask
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.config.load import load_config
from areal_bus.launch.file_limit import expected_workers
from areal_bus.records import Group
from tests.support.processes import until
from tools.bench import stand_ins
from tools.bench.scale_workers import peak_bytes

WORKERS = 60
ENOUGH = OWN_FILES + FILES_PER_WORKER * WORKERS


def limit_files(soft, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_the_check_counts_the_workers_of_a_cluster():
    assert expected_workers(load_config("math-7b", [])) == 210


@pytest.mark.slow
def test_a_run_with_too_many_workers_is_refused_before_it_starts(run):
    arguments = "run", "--role", "controller", "--config", run.config, "generator.workers=998"
    error = run.command(*arguments, prepare=(limit_files, 1024, 1024)).refuse()
    assert "1000 workers" in error and "ulimit -Hn" in error and "at least 4096" in error
    assert not run.folder.holds_a_run()


@pytest.mark.slow
async def test_workers_join_beyond_the_soft_limit_and_are_refused_at_the_hard_one(run):
    raise_file_limit()
    controller = run.controller("bus.heartbeat_s=0.5", "train.steps=9999", prepare=(limit_files, 100, ENOUGH))
    assert f"has room for {WORKERS} workers" in controller.err
    address, may_start = Address.parse(run.folder.info().address), asyncio.Event()
    with Sockets(read_key()) as sockets:
        roles = ["trainer", "reward", *["generator"] * (WORKERS - 2)]
        trainer, grader, *generators = await asyncio.gather(
            *(Link.join(sockets, address, role) for role in roles)
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(stand_ins.trainer(trainer, may_start))
            tasks.create_task(stand_ins.reward(grader))
            for link in generators:
                tasks.create_task(stand_ins.generator(link))
            await asyncio.to_thread(
                until, lambda: sum(worker.ready for worker in run.status().workers) > WORKERS
            )
            may_start.set()  # so that the controller opens files while the crowd is at its port
            late = (Link.join(sockets, address, "generator") for _ in range(2 * ENOUGH))
            refusals = await asyncio.gather(*late, return_exceptions=True)
            advice = f"at least {ENOUGH + FILES_PER_WORKER}"
            assert all(isinstance(refusal, UserError) and advice in str(refusal) for refusal in refusals)
            await trainer.policy(newer_than=len(run.metrics()))
            await ask(sockets, address, events.Stop())
    controller.succeed()


@pytest.mark.slow
async def test_answers_that_find_no_grader_wait_in_their_generators_and_none_is_lost(run):
    controller = run.controller("buffer.memory_mb=8")
    address, text = Address.parse(run.folder.info().address), "x" * 500_000

    with Sockets(read_key()) as sockets:
        generators = [await Link.join(sockets, address, "generator") for _ in range(10)]
        before = peak_bytes(controller.pid)
        async with asyncio.TaskGroup() as tasks:
            serving = [
                tasks.create_task(link.serve(asyncio.sleep(0), events.Heartbeat)) for link in generators
            ]
            scores = asyncio.gather(
                *(
                    link.request(events.Grade(key=f"{link.name}/{n}", response=text))
                    for link in generators
                    for n in range(40)
                )
            )
            # A request that comes after all 200 MB is answered, though none of them can be.
            for link in generators:
                await link.request(events.GroupDone(key="late", group=Group(), discarded="prompt_refused"))
            assert not scores.done()
            serving.append(tasks.create_task(stand_ins.reward(await Link.join(sockets, address, "reward"))))
            assert [score.reward for score in await scores] == [1.0] * 400
            assert peak_bytes(controller.pid) - before < 40e6
            for task in serving:
                task.cancel()

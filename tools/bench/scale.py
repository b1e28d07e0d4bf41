"""The real controller, ledger and bus under stand-in workers.

usage: python -m tools.bench.scale
"""

import asyncio
import resource
import time
from collections.abc import Sequence

import psutil
import structlog
import uvloop

from areal_bus.bus.keys import read_key
from areal_bus.bus.link import Link
from areal_bus.bus.sockets import Address, Sockets
from tests.support.models import make_model
from tests.support.runs import Run, scratch_run
from tools.bench import stand_ins
from tools.bench.figures import ratios, spread

ROUNDS, BATCH = 3, 128
Mark = tuple[float, float]  # the time, and the controller's processor time


async def drive(run: Run, pid: int, generators: int, steps: Sequence[int], full_at: int) -> list[Mark]:
    """A mark at each of `steps`. The trainer starts once `full_at` groups are ready."""
    address, controller, marks = Address.parse(run.folder.info().address), psutil.Process(pid), []
    with Sockets(read_key()) as sockets:
        links = [await Link.join(sockets, address, "generator") for _ in range(generators)]
        async with asyncio.TaskGroup() as tasks:
            trainer, may_start = await Link.join(sockets, address, "trainer"), asyncio.Event()
            tasks.create_task(stand_ins.trainer(trainer, may_start))
            for _ in range(4):
                tasks.create_task(stand_ins.reward(await Link.join(sockets, address, "reward")))
            for link in links:
                tasks.create_task(stand_ins.generator(link))
            while full_at and (await asyncio.to_thread(run.status)).ready_groups < full_at:  # noqa: ASYNC110
                await asyncio.sleep(0.5)
            may_start.set()
            for step in steps:
                if step:
                    await trainer.policy(newer_than=step - 1)
                marks.append((time.monotonic(), sum(controller.cpu_times()[:2])))
    return marks


def load(
    generators: int, answers: int, tokens: int, bound: int, steps: Sequence[int], last: int
) -> list[Mark]:
    with scratch_run() as run:
        controller = run.controller(
            f"rollout={{group_size: {answers}, max_new_tokens: {tokens}}}",
            f"model={stand_in_model(run)}",
            f"train={{steps: {last}, batch_size: {BATCH}}}",
            f"staleness.max={bound}",
            "generator.max_concurrent=16",
            "keep.rollouts=1",
            "bus.heartbeat_s=1",
        )
        full_at = bound * BATCH if steps[0] else 0
        marks = uvloop.run(drive(run, controller.pid, generators, steps, full_at))
        controller.succeed()
        assert sum(row["response_tokens"] for row in run.metrics()) == last * BATCH * answers * tokens
    return marks


def stand_in_model(run: Run) -> str:
    return str(make_model(run.home / "long", max_position_embeddings=1 << 14))


def group_ms(start: Mark, end: Mark, steps: int) -> float:
    return 1000 * (end[1] - start[1]) / (steps * BATCH)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    rates, young, old, deep = [], [], [], []
    for _ in range(ROUNDS):
        marks = load(256, 16, 8000, bound=4, steps=(0, 8), last=8)
        rates.append(8 * BATCH * 16 * 8000 / (marks[1][0] - marks[0][0]) / 1e6)
        marks = load(4, 1, 8, bound=1, steps=(2, 12, 90, 100), last=102)
        young.append(group_ms(marks[0], marks[1], steps=10))
        old.append(group_ms(marks[2], marks[3], steps=10))
        print(f"{rates[-1]:.1f}M tokens/s; {young[-1]:.2f} and {old[-1]:.2f} ms a group", flush=True)
        # Over a whole run, because a trainer that computes nothing empties the buffer as fast as it can.
        marks = load(4, 1, 8, bound=63, steps=(1, 64), last=64)
        deep.append(1000 * marks[1][1] / (64 * BATCH))
    print(f"256 generators, 16 answers of 8,000 tokens: {spread(rates, 1)} million tokens a second")
    print(f"controller's time for a small group: {spread(young)} ms")
    print(f"  after 11,520 groups: {ratios(old, young)} times that")
    print(f"  with 8,192 groups in the buffer, not 256, start-up included: {ratios(deep, young)} times that")

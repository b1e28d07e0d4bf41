"""One process of stand-in workers for tools.bench.scale. It prints what it measured, as JSON.

The release runs this file too, with its own `Link` and stand-ins. So it imports only what both sides have.
"""

import asyncio
import itertools
import json
import os
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import structlog
import uvloop

from areal_bus.bus.codec import decode
from areal_bus.bus.keys import read_key
from areal_bus.bus.link import Link
from areal_bus.bus.sockets import WORKERS_TOPIC, Address, Sockets
from areal_bus.store.folder import RunFolder
from tools.bench import stand_ins

events: Any = vars(stand_ins)["events"]  # the release has them elsewhere


class Job(NamedTuple):
    address: str
    controller_pid: int
    generators: int = 0
    graders: int = 0
    marks: list[int] | None = None  # be the trainer too, and note the times at which these versions come
    checkpoint_mb: int = 0  # be only a trainer, which writes real checkpoints and times the broadcasts


async def load(job: Job, sockets: Sockets) -> dict[str, Any]:
    address, controller, marks = Address.parse(job.address), psutil.Process(job.controller_pid), []
    began = time.monotonic()
    generators = await asyncio.gather(
        *(Link.join(sockets, address, "generator") for _ in range(job.generators))
    )
    joining_s = time.monotonic() - began
    async with asyncio.TaskGroup() as tasks:
        if job.marks:
            trainer, may_start = await Link.join(sockets, address, "trainer"), asyncio.Event()
            tasks.create_task(stand_ins.trainer(trainer, may_start))
            may_start.set()
        for _ in range(job.graders):
            tasks.create_task(stand_ins.reward(await Link.join(sockets, address, "reward")))
        for link in generators:
            tasks.create_task(stand_ins.generator(link))
        for version in job.marks or ():
            if version:
                await trainer.policy(newer_than=version - 1)
            marks.append(
                {
                    "wall_s": time.monotonic(),
                    "controller_s": sum(controller.cpu_times()[:2]),
                    "workers_s": time.process_time(),
                    "files": controller.num_fds(),
                    "peak_bytes": peak_bytes(job.controller_pid),
                }
            )
    return {"joining_s": joining_s, "marks": marks}


def peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


async def time_broadcasts(job: Job, sockets: Sockets) -> dict[str, Any]:
    link = await Link.join(sockets, Address.parse(job.address), "trainer")
    folder, heard_at, commits_s = RunFolder(link.config.output), [], []

    async def listen() -> None:
        broadcasts = sockets.subscribe(link.address.at(link.welcome.ports["broadcasts"]), WORKERS_TOPIC)
        while True:
            if isinstance(decode((await broadcasts.recv_multipart())[-1]).event, events.PolicyVersion):
                heard_at.append(time.monotonic())

    async def publish(step: int, incarnation: int) -> None:
        began = time.monotonic()
        done = events.StepDone(key=f"step/{step}", step=step, checksum="none", metrics={})
        reporting = asyncio.create_task(link.request(done))
        await link.policy(newer_than=step - 1)
        commits_s.append(time.monotonic() - began)
        await reporting
        staged = folder.staged(incarnation, folder.checkpoint(step))
        fields = await asyncio.to_thread(write_checkpoint, staged, step, job.checkpoint_mb)
        await link.request(events.CheckpointSaved(key=f"checkpoint/{step}", step=step, **fields))

    async def train() -> None:
        """Like the real trainer, it asks for the next batch while it still publishes the last version."""
        place: Any = await link.request(events.Muster(key="muster", host="127.0.0.1", port=1))
        listening = asyncio.create_task(listen())
        order = await link.request(events.NextBatch(key="batch/1", step=1))
        step = 1
        while not isinstance(order, events.Finish):
            asking = link.request(events.NextBatch(key=f"batch/{step + 1}", step=step + 1))
            order, _ = await asyncio.gather(asking, publish(step, place.incarnation))
            step += 1
        listening.cancel()
        await link.request(events.TrainerDone(key="done", final=True))

    progress = itertools.count()
    await link.serve(train(), lambda: events.Heartbeat(ready=True, progress=next(progress)))
    gap_s = max(later - earlier for earlier, later in itertools.pairwise(heard_at))
    return {"late_s": max(gap_s - link.config.bus.heartbeat_s, 0), "commit_s": max(commits_s)}


def write_checkpoint(folder: Path, step: int, megabytes: int) -> dict[str, str]:
    """Returns the fields that `CheckpointSaved` needs. The release has no checksums."""
    folder.mkdir(parents=True)
    with (folder / "state").open("wb") as file:
        file.writelines(itertools.repeat(os.urandom(1 << 20), megabytes))
        os.fsync(file.fileno())
    with suppress(ModuleNotFoundError):
        from areal_bus.store.checkpoints import write_header
        from areal_bus.store.damage import record_files

        return {"checksum": write_header(folder, step, record_files(folder, [folder / "state"]))}
    return {}


async def main(job: Job) -> None:
    with Sockets(read_key()) as sockets:
        print(json.dumps(await (time_broadcasts if job.checkpoint_mb else load)(job, sockets)))


if __name__ == "__main__":
    # One process stands in for many, each of which would have a limit of its own.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger("warning"),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    uvloop.run(main(Job(**json.loads(sys.argv[1]))))

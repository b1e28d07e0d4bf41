"""Workers that speak the real protocol over real sockets, and compute nothing."""

import asyncio
import itertools
from functools import cache
from pathlib import Path

from areal_bus import events
from areal_bus.bus.link import Link
from areal_bus.engines.protocol import Completion
from areal_bus.records import Answer, Group, group_name, pack_ids
from areal_bus.rollout.moving.pieces import Piece
from areal_bus.store.checkpoints import write_header
from areal_bus.store.damage import record_files
from areal_bus.store.folder import RunFolder

CHARACTERS_PER_TOKEN = 3
# What a real generator saves in one heartbeat: this many new tokens, of each of this many answers.
TOKENS_PER_PIECE, PIECES_PER_SAVE = 50, 256


@cache
def _group(answers: int, tokens: int, version: int) -> Group:
    answer = Answer.of(range(tokens), [-1.0] * tokens, [version] * tokens, 1.0)
    return Group(raw_prompt_ids=pack_ids(range(100)), answers=[answer] * answers)


@cache
def _saves(answers: int, tokens: int) -> list[bytes]:
    """A group's tokens, in the parts in which a real generator would send so many."""
    pieces = []
    for start in range(0, tokens, TOKENS_PER_PIECE):
        count = min(TOKENS_PER_PIECE, tokens - start)
        new = Completion(list(range(50_000, 50_000 + count)), [-1.0] * count, [0] * count)
        pieces += [Piece(f"{n:032x}.1", f"{n:016x}", 0, start, new).pack() for n in range(answers)]
    return [b"".join(pieces[at : at + PIECES_PER_SAVE]) for at in range(0, len(pieces), PIECES_PER_SAVE)]


async def generator(link: Link) -> None:
    """Every answer is saved and graded through the controller, as a real one is."""
    config, version, leases, done = link.config, 0, set[str](), itertools.count()
    text = "x" * CHARACTERS_PER_TOKEN * config.rollout.max_new_tokens

    async def deliver(work: events.Generate) -> None:
        group = _group(work.answers, config.rollout.max_new_tokens, version)
        saves = _saves(work.answers, config.rollout.max_new_tokens) if config.generator.save_tokens else []
        for number, data in enumerate(saves):
            key = f"tokens/{work.lease}/{number}"
            await link.request(events.SaveTokens(key=key, pieces={group_name(work.lease): data}))
        await asyncio.gather(
            *(link.request(events.Grade(key=f"{work.lease}/{n}", response=text)) for n in range(work.answers))
        )
        await link.request(events.GroupDone(key=work.lease, group=group))
        leases.remove(work.lease)

    async def follow_policy() -> None:
        nonlocal version
        while True:
            version = (await link.policy(newer_than=version)).version
            link.send_heartbeat()

    async def take_work() -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(follow_policy())
            async for work in link.work():
                if isinstance(work, events.Generate):
                    leases.add(work.lease)
                    tasks.create_task(deliver(work))

    def heartbeat() -> events.Heartbeat:
        capacity = config.generator.max_concurrent
        return events.Heartbeat(
            ready=True, version=version, capacity=capacity, leases=list(leases), progress=next(done)
        )

    await link.serve(take_work(), heartbeat)


async def reward(link: Link) -> None:
    async def grade() -> None:
        async for work in link.work():
            if isinstance(work, events.Grade):
                link.send(events.Score(key=work.key, reward=1.0))

    await link.serve(grade(), lambda: events.Heartbeat(ready=True, capacity=64))


def _write_checkpoint(folder: Path, step: int) -> str:
    """Without one that it can verify, the controller would delete no old batch."""
    folder.mkdir(parents=True)
    (folder / "state").write_bytes(b"state")
    return write_header(folder, step, record_files(folder, [folder / "state"]))


async def trainer(link: Link, may_start: asyncio.Event) -> None:
    folder = RunFolder(link.config.output)

    async def train() -> None:
        place = await link.request(events.Muster(key="muster", host="127.0.0.1", port=1))
        assert isinstance(place, events.Formation)
        await may_start.wait()
        for step in itertools.count(1):
            if isinstance(
                await link.request(events.NextBatch(key=f"batch/{step}", step=step)), events.Finish
            ):
                await link.request(events.TrainerDone(key="done", final=True))
                return
            await link.request(events.StepDone(key=f"step/{step}", step=step, checksum="none", metrics={}))
            staged = folder.staged(place.incarnation, folder.checkpoint(step))
            checksum = await asyncio.to_thread(_write_checkpoint, staged, step)
            await link.request(events.CheckpointSaved(key=f"checkpoint/{step}", step=step, checksum=checksum))

    await link.serve(train(), lambda: events.Heartbeat(ready=True))

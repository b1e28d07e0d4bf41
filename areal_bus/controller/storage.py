"""The controller's large reads and writes. Each kind has a thread, so that none holds up the ledger.

a group's images    -> images/DIGEST         -> the group, as below
a delivered group   -> waiting/N.msgpack     -> the ledger -> Ack
a released batch    -> the ledger            -> rollouts/STEP.msgpack, copied from waiting/ -> BatchReady
an evaluated group  -> a temporary file      -> evaluations/STEP/, once its set is whole -> the ledger
a saved checkpoint  -> the ledger            -> read back and verified -> older files are deleted
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import NoReturn, TypeVar

from areal_bus.controller.images import ImageServer, KeptImages, RowImages
from areal_bus.controller.journal import Action, Journal, one_by_one
from areal_bus.controller.ledger import HeldGroup, Ledger
from areal_bus.controller.saved_tokens import TokenStore
from areal_bus.records import Group, JsonObject
from areal_bus.schedule.buffer import Release
from areal_bus.schedule.metrics import GroupFigures
from areal_bus.store.checkpoints import verify_checkpoint
from areal_bus.store.damage import Damaged
from areal_bus.store.data_record import source_and_row
from areal_bus.store.evaluations import EvaluatedGroup, EvaluationWriter, prune_evaluations
from areal_bus.store.folder import Kind, RunFolder
from areal_bus.store.rollouts import pack_rollout, write_packed
from areal_bus.store.waiting import Place, WaitingGroups, pack_group, read_waiting
from areal_bus.system.threads import SerialThread, for_ever

Transact = Callable[[Iterable[Action]], None]
T = TypeVar("T")


def in_a_thread(transact: Transact) -> Journal:
    return Journal(transact, SerialThread("storage"))


class Storage:
    def __init__(
        self,
        ledger: Ledger,
        journal: Journal,
        max_bytes: int,
        start: Callable[[Transact], Journal] = in_a_thread,
        row_images: RowImages = lambda _: None,
    ) -> None:
        self.ledger, self.journal, self.folder = ledger, journal, ledger.folder
        self._waiting = WaitingGroups(self.folder)
        self._groups = start(partial(self._while_ours, self._waiting.transact))
        others = [start(partial(self._while_ours, one_by_one)) for _ in range(5)]
        self._batches, self._checks, self._deleting, self._evaluated, tokens = others
        self.journals = journal, self._groups, *others
        self.tokens = TokenStore(self.folder.saved_tokens, tokens, max_bytes // 4)
        self._kept_images = KeptImages(self.folder, row_images)
        self.images = ImageServer(self._kept_images, self._groups, self._deleting)
        self._writers: dict[tuple[int, str], EvaluationWriter] = {}  # for the thread of `_evaluated` alone
        self._newest_file = 0  # groups that the ledger has yet to hear of lie in this one or a later one
        self._unwritten_bytes, self._max_bytes = 0, max_bytes - max_bytes // 4
        self._has_room = asyncio.Event()

    async def run(self) -> NoReturn:
        await for_ever(*(journal.run() for journal in self.journals))

    async def flush(self) -> None:
        while busy := [journal for journal in self.journals if not journal.is_idle]:
            await busy[0].flush()

    async def room(self) -> None:
        """Returns when the groups that wait in memory for the disk are few enough."""
        while self._unwritten_bytes > self._max_bytes:
            self._has_room.clear()
            await self._has_room.wait()

    def store_group(self, group: Group, then: Callable[[GroupFigures, Place], None]) -> None:
        def write() -> tuple[GroupFigures, Place]:
            return GroupFigures.of(group), self._waiting.append(pack_group(group))

        def stored(result: tuple[GroupFigures, Place]) -> None:
            then(*result)
            self._newest_file = result[1].file

        self._write_counted(self._groups, group, write, stored)

    def store_evaluated(
        self, step: int, name: str, rows: int, evaluated: EvaluatedGroup, then: Action
    ) -> None:
        """When `then` runs for the last of a set's `rows`, the set's file is on disk."""

        def write() -> None:
            if (step, name) not in self._writers:
                self._writers[step, name] = EvaluationWriter(self.folder, step, name, rows)
            self._writers[step, name].add(evaluated)
            if self._writers[step, name].is_complete:
                del self._writers[step, name]

        self._write_counted(self._evaluated, evaluated.group, write, lambda _: then())

    def prune_evaluations(self, name: str, latest: int) -> None:
        """Only once the ledger has the evaluation that takes their place."""
        prune = partial(prune_evaluations, self.folder, name, latest)
        self.journal.write(then=partial(self._evaluated.write, prune))

    def release(self, release: Release, metrics: JsonObject | None = None) -> None:
        self._groups.write(self._waiting.end_file)
        record = partial(self.ledger.release, release, metrics)
        self.journal.call(record, partial(self._write_batch, release.step))

    def finish_batches(self) -> None:
        """Write those that an earlier controller had released, but not written."""

        def write(groups: list[HeldGroup]) -> None:
            by_step = defaultdict(list)
            for group in groups:
                by_step[group.step].append(group)
            for step in sorted(filter(None, by_step)):
                self._write_batch(step, by_step[step])

        self.journal.call(partial(self.ledger.held_groups, "step NOT NULL"), write)

    def after_batches(self, action: Action) -> None:
        """Act once the ledger has all that came before, and every released batch is on disk."""
        self.journal.write(then=partial(self._batches.write, then=action))

    def verify_checkpoint(
        self, step: int, checksum: str | None, then: Callable[[Damaged | None], None]
    ) -> None:
        def verify() -> Damaged | None:
            try:
                verify_checkpoint(self.folder.checkpoint(step), checksum)
            except Damaged as damage:
                return damage
            return None

        self.journal.write(then=partial(self._checks.call, verify, then))

    def prune(self, kind: Kind, below: int, keep: Collection[int] = ()) -> None:
        """Only once the ledger has all that came before, so that it never names a deleted file."""
        self.journal.write(then=partial(self._deleting.write, partial(self.folder.prune, kind, below, keep)))

    def conclude(self, next_step: int) -> None:
        """Let `rollouts` list what was dropped since the last batch. A later release rewrites that file."""

        def show(groups: list[HeldGroup]) -> None:
            if groups:
                self._batches.write(partial(_write_rollouts, self.folder, next_step, groups))

        self.tokens.clear()
        self._groups.write(self._waiting.end_file)
        self.journal.call(self.ledger.discarded_or_trained, show)
        self._newest_file = 1 << 62  # no more groups are taken
        self._prune_waiting()

    def _while_ours(self, transact: Transact, changes: Iterable[Action]) -> None:
        self.folder.lock.require_ours()
        transact(changes)

    def _write_counted(
        self, journal: Journal, group: Group, write: Callable[[], T], then: Callable[[T], object]
    ) -> None:
        """The group takes up `room` until it is written."""
        size = len(group.raw_prompt_ids) + sum(
            len(answer.raw_prompt_ids)
            + len(answer.raw_routes)
            + len(answer.raw_ids) * (3 + len(answer.raw_arrays))
            for answer in group.answers
        )
        self._unwritten_bytes += size

        def write_images_first() -> T:
            self._kept_images.require(group.image_digests)
            return write()

        def written(result: T) -> None:
            self._unwritten_bytes -= size
            self._has_room.set()
            then(result)

        journal.call(write_images_first, written)

    def _write_batch(self, step: int, groups: list[HeldGroup]) -> None:
        def written(checksum: str) -> None:
            self.journal.write(partial(self.ledger.record_batch, step, checksum))
            self._prune_waiting()

        self._batches.call(partial(_write_rollouts, self.folder, step, groups), written)

    def _prune_waiting(self) -> None:
        newest = self._newest_file
        self.journal.call(
            self.ledger.oldest_waiting_file,
            lambda oldest: self.prune("waiting", min(oldest or newest, newest)),
        )


def _write_rollouts(folder: RunFolder, step: int, groups: Sequence[HeldGroup]) -> str:
    def packed(group: HeldGroup) -> tuple[bytes, bytes]:
        source, row = source_and_row(group.row)
        body = read_waiting(folder, group.place) if group.place else pack_group(Group(source=source))
        return pack_rollout(group.slot.lease, row, group.epoch, group.state, body)

    return write_packed(folder.rollouts(step), len(groups), map(packed, groups))

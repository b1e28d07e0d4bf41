"""Taking in checkpoints, and deleting the files that a run no longer needs."""

from collections.abc import Callable, Iterable
from functools import partial

import structlog

from areal_bus.controller.storage import Storage
from areal_bus.schedule.history import History
from areal_bus.schedule.versions import Versions
from areal_bus.store.damage import Damaged

log = structlog.get_logger()


class Retention:
    def __init__(
        self, storage: Storage, versions: Versions, history: History, in_use: Callable[[], Iterable[int]]
    ) -> None:
        """`in_use` gives the oldest version that each generator may still read."""
        self._storage, self._journal, self._ledger = storage, storage.journal, storage.ledger
        self._versions, self._checkpoints, self._in_use = versions, versions.checkpoints, in_use
        self._may_diverge = True
        self.warnings: list[str] = []
        # The user may have deleted older ones, to make room.
        self._forget(
            [step for step in history.checkpoints[:-1] if not storage.folder.checkpoint(step).exists()]
        )
        for step, checksum in history.unverified.items():
            self._verify(step, checksum)

    def add_checkpoint(self, step: int, checksum: str | None, incarnation: int) -> None:
        if step <= self._checkpoints.newest:  # a trainer repeats its report until it hears our reply
            return
        folder = self._storage.folder
        self._checkpoints.verified[step] = False
        self._journal.write(
            partial(folder.promote, incarnation, folder.checkpoint(step)),
            partial(self._ledger.record_checkpoint, step, checksum),
        )
        self._verify(step, checksum)

    def prune(self) -> None:
        versions, checkpoints = self._versions, self._checkpoints
        if unwanted := checkpoints.drop_unwanted(versions.being_evaluated, self._may_diverge):
            self._journal.write(partial(self._ledger.forget_checkpoints, unwanted))
        kept = {
            "checkpoints": set(checkpoints.verified),
            "weights": {*checkpoints.verified, versions.restored},
        }
        for kind, oldest in versions.oldest_to_keep(self._in_use()).items():
            self._storage.prune(kind, oldest, kept.get(kind, ()))

    def conclude(self, has_failed: bool) -> None:
        self._may_diverge = has_failed
        self.prune()

    def _verify(self, step: int, checksum: str | None) -> None:
        self._storage.verify_checkpoint(step, checksum, then=partial(self._on_verified, step, checksum))

    def _on_verified(self, step: int, checksum: str | None, damage: Damaged | None) -> None:
        if step not in self._checkpoints.verified:
            return
        if damage:
            self.warnings = [
                f"the checkpoint of step {step} is not used, and older ones stay. {damage.finding}"
            ]
            log.warning(self.warnings[0])
            self._forget([step])
        else:
            self._checkpoints.verified[step] = True
            self._journal.write(partial(self._ledger.record_checkpoint, step, checksum, verified=True))
            self.prune()

    def _forget(self, steps: list[int]) -> None:
        for step in steps:
            del self._checkpoints.verified[step]
        self._journal.write(partial(self._ledger.forget_checkpoints, steps))

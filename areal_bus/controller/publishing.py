"""Taking in the trainer's versions, and announcing each once it is on disk."""

from collections.abc import Callable
from functools import partial

import structlog

from areal_bus.controller.storage import Storage
from areal_bus.events import PolicyVersion, StepDone, VersionRestored
from areal_bus.records import JsonObject
from areal_bus.schedule.versions import Versions

log = structlog.get_logger()


class Publisher:
    def __init__(
        self, storage: Storage, versions: Versions, broadcast: Callable[[PolicyVersion], None]
    ) -> None:
        self._journal, self._ledger, self._folder = storage.journal, storage.ledger, storage.folder
        self._versions, self._broadcast = versions, broadcast
        self._announced: PolicyVersion | None = None

    def commit(
        self, done: StepDone, incarnation: int, elapsed_s: float, then: Callable[[JsonObject], None]
    ) -> None:
        """`then` gets the step's metrics, once, however often the trainer repeats its report."""

        def committed(metrics: JsonObject | None) -> None:
            if metrics:
                log.info("version committed", version=done.step)
                self._versions.commit(done.step, done.checksum)
                self.announce()
                then(metrics)

        self._journal.write(
            partial(self._folder.promote, incarnation, self._folder.weights(done.step)),
            partial(self._ledger.open_evaluations, self._versions.evaluations_due(done.step)),
        )
        record = partial(self._ledger.commit_version, done.step, done.checksum, elapsed_s, done.metrics)
        self._journal.call(record, then=committed)

    def restore(self, restored: VersionRestored, incarnation: int) -> None:
        self._versions.restore(restored.step, restored.checksum)
        self._journal.write(
            partial(self._folder.promote, incarnation, self._folder.weights(restored.step)),
            partial(self._ledger.replace_version, restored.step, restored.checksum),
        )
        self.announce()

    def announce(self) -> None:
        """Broadcast the version that generators should run, once the ledger has all that came before."""

        def broadcast() -> None:
            self._announced = announcement
            self.repeat()

        if (announcement := self._versions.announcement()).version != self._versions.unpublished:
            self._journal.write(then=broadcast)

    def repeat(self) -> None:
        """What was announced is on disk already, so this waits for nothing."""
        if self._announced:
            self._broadcast(self._announced)

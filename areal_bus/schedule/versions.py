"""Which version is committed, which is announced, and what may be deleted."""

from collections.abc import Iterable

from areal_bus.config.schema import Config
from areal_bus.events import PolicyVersion
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.schedule.history import History
from areal_bus.schedule.kept_checkpoints import Checkpoints
from areal_bus.store.folder import Kind


class Versions:
    def __init__(self, config: Config, evaluations: Evaluations, history: History) -> None:
        self.committed = max(history.checksums, default=0)
        verified = {step: step not in history.unverified for step in history.checkpoints}
        self.checkpoints = Checkpoints(config, verified, history.evaluations)
        self.restored = -1  # an earlier version that the trainer has written again, for its checkpoint
        self._checksums = dict(history.checksums)
        self._config = config
        self._evaluations = evaluations
        unfinished = {*history.open_evaluations, *self.evaluations_due(self.committed)}
        unfinished -= {(result["step"], result["set"]) for result in history.evaluations}
        self.resumed_evaluations = sorted(key for key in unfinished if key[1] in config.data.eval_sets)
        evaluations.open(self.resumed_evaluations)

    @property
    def checkpoint(self) -> int:
        return self.checkpoints.newest

    @property
    def unpublished(self) -> int | None:
        """The committed version, if its files are gone and the trainer has yet to write them again."""
        return self.committed if self._checksums.get(self.committed) == "" else None

    @property
    def being_evaluated(self) -> set[int]:
        return self._evaluations.open_versions

    def restore(self, version: int, checksum: str) -> None:
        self.restored = version
        if version in self._checksums:
            self._checksums[version] = checksum

    def evaluations_due(self, version: int) -> list[tuple[int, str]]:
        every = self._config.eval.every
        due = version in (0, self._config.train.steps) or (every and version % every == 0)
        return [(version, name) for name in self._config.data.eval_sets] if due else []

    def commit(self, version: int, checksum: str) -> None:
        self.committed, self._checksums[version] = version, checksum
        self._evaluations.open(self.evaluations_due(version))
        announced = self.announcement().version
        self._checksums = {kept: known for kept, known in self._checksums.items() if kept >= announced}

    def announcement(self) -> PolicyVersion:
        """Held back while an evaluation is open, so that any generator can take over its lost tasks."""
        held = self._evaluations.version
        version = self.committed if held is None else held
        return PolicyVersion(version=version, checksum=self._checksums.get(version))

    def oldest_to_keep(self, versions_in_use: Iterable[int]) -> dict[Kind, int]:
        def recent(count: int | str) -> int:
            return self.committed + 1 - count if isinstance(count, int) else 0

        keep, checkpoint = self._config.keep, self.checkpoints.newest_verified
        return {
            "weights": min(recent(keep.weights), self.announcement().version, *versions_in_use),
            "rollouts": min(recent(keep.rollouts), checkpoint + 1),  # a restart replays the later ones
            "checkpoints": checkpoint,
        }

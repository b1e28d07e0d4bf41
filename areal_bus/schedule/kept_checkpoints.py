"""Which checkpoints stay, and which one a diverged run goes back to."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from areal_bus.config.schema import Config
from areal_bus.records import JsonObject


class Checkpoints:
    def __init__(
        self, config: Config, verified: Mapping[int, bool], evaluations: Iterable[JsonObject]
    ) -> None:
        self.verified = dict(verified)  # by step, for each one that is stored
        self._keep, self._updates_in_a_step = config.keep.checkpoints, config.train.minibatches
        self._first_set = next(iter(config.data.eval_sets), None)
        self._accuracies: dict[str | None, dict[int, float]] = defaultdict(dict)  # by setup, and then by step
        self._newest_trainable = 0  # the newest version from which an update has succeeded
        for result in evaluations:
            self.note_evaluation(result)

    @property
    def newest(self) -> int:
        return max(self.verified, default=0)

    @property
    def newest_verified(self) -> int:
        return max((step for step, is_verified in self.verified.items() if is_verified), default=0)

    def before(self, version: int) -> int:
        return max((step for step in self.verified if step < version), default=0)

    def note_step(self, metrics: JsonObject) -> None:
        if (metrics.get("skipped_updates") or 0) < self._updates_in_a_step:
            self._newest_trainable = max(self._newest_trainable, metrics["step"] - 1)

    def note_evaluation(self, result: JsonObject) -> None:
        self._first_set = self._first_set or result["set"]  # a run that no longer evaluates keeps its best
        if result["set"] == self._first_set and result["accuracy"] is not None:
            self._accuracies[result.get("setup")][result["step"]] = result["accuracy"]

    def drop_unwanted(self, being_evaluated: Collection[int], may_diverge: bool) -> list[int]:
        """Forget those that need not stay, and return them. Only a newer verified one displaces another."""
        keep, steps = self._keep, sorted(step for step in self.verified if step <= self.newest_verified)
        wanted = {*steps[-keep.last :], *(step for step in steps if keep.every and step % keep.every == 0)}
        for accuracy in self._accuracies.values():  # results of different setups cannot be compared
            ranked = sorted((accuracy[step], step) for step in steps if step in accuracy)
            wanted.update(step for _, step in ranked[::-1][: keep.best])
        if keep.best:
            wanted.update(being_evaluated)
        if may_diverge:  # broken weights may show only in the next step
            wanted.add(self.before(self._newest_trainable + 1))
        unwanted = [step for step in steps if step not in wanted]
        for step in unwanted:
            del self.verified[step]
        return unwanted

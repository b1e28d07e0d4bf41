"""What becomes of an evaluation's groups once they are delivered."""

from functools import partial

import structlog

from areal_bus.controller.storage import Storage
from areal_bus.inputs import Inputs
from areal_bus.records import Fate, Group, JsonObject
from areal_bus.schedule.evaluation import EvalTask, Evaluations

log = structlog.get_logger()


class EvalResults:
    def __init__(self, inputs: Inputs, evaluations: Evaluations, storage: Storage) -> None:
        self._inputs, self._evaluations, self._storage = inputs, evaluations, storage

    def record(self, task: EvalTask, group: Group, discarded: Fate | None) -> JsonObject | None:
        """The set's line in eval.jsonl, if this was its last task."""
        if result := self._evaluations.record_answers(task, group.answers):
            result["setup"] = self._inputs.eval_setup(task.set)
            log.info("evaluated", **result)
            self._storage.journal.write(partial(self._storage.ledger.finish_evaluation, result))
        return result

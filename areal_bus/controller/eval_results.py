"""What becomes of an evaluation's groups once they are delivered."""

from collections.abc import Callable
from functools import partial

import structlog

from areal_bus.controller.storage import Storage
from areal_bus.inputs import Inputs
from areal_bus.records import Fate, Group, JsonObject
from areal_bus.schedule.evaluation import EvalTask, Evaluations
from areal_bus.store.evaluations import EvaluatedGroup

log = structlog.get_logger()


class EvalResults:
    def __init__(self, inputs: Inputs, evaluations: Evaluations, storage: Storage) -> None:
        self._inputs, self._evaluations, self._storage = inputs, evaluations, storage

    def store(
        self, task: EvalTask, group: Group, discarded: Fate | None, then: Callable[[JsonObject], None]
    ) -> None:
        """`then` gets the set's line in eval.jsonl, if this was its last task.

        A task counts only once it is stored. So its evaluation stays open, and keeps its weights for a
        controller that must begin it again, until the ledger can be told that it is finished.
        """

        evaluated = EvaluatedGroup(lease=task.lease, row=task.row, discarded=discarded, group=group)
        rows = len(self._inputs.eval_sets[task.set])
        self._storage.store_evaluated(
            task.version, task.set, rows, evaluated, partial(self._record, task, group, then)
        )

    def _record(self, task: EvalTask, group: Group, then: Callable[[JsonObject], None]) -> None:
        if result := self._evaluations.record_answers(task, group.answers):
            result["setup"] = self._inputs.eval_setup(task.set)
            log.info("evaluated", **result)
            self._storage.journal.write(partial(self._storage.ledger.finish_evaluation, result))
            if (latest := self._inputs.config.keep.evaluations) != "all":
                self._storage.prune_evaluations(task.set, latest)
            then(result)

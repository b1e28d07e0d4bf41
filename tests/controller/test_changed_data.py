"""Going back in a run whose skipped rows have changed, by a branch or a repair."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from areal_bus.controller.branching import branch
from areal_bus.controller.coordinator import Coordinator
from areal_bus.controller.reordering import continue_order
from areal_bus.store.folder import RunFolder
from tests.controller.damaged_runs import SOME_FAULTS, repair, simulation
from tests.controller.simulation import MOVING, Tasks

ROWS = 12
SETTINGS = "train={steps: 13, checkpoint_every: 1}", "keep.checkpoints.every=1", "data.eval=null"


class SkippingTasks(Tasks):
    fingerprint = "data"

    def __init__(self, left_out):
        self.left_out = sorted(left_out)
        self.row_numbers = [row for row in range(ROWS) if row not in left_out]
        super().__init__(len(self.row_numbers))


@pytest.mark.parametrize("seed", range(11))
def test_each_epoch_still_takes_each_task_once(seed, monkeypatch):
    settings = *SETTINGS, *(MOVING if seed >= 8 else ())
    chance, left_out, ever_left_out = random.Random(seed), set(), set()

    def start(inputs, history, storage, *rest):
        inputs = SimpleNamespace(config=inputs.config, train_set=SkippingTasks(left_out), eval_sets={})
        order = continue_order(inputs, history)
        storage.ledger.transact([storage.ledger.remember_files])
        return Coordinator(inputs, history, storage, *rest, order)

    monkeypatch.setattr("tests.controller.simulation.Coordinator", start)
    with simulation(seed, SOME_FAULTS, *settings) as run, capture_logs():
        for step in (2, 4):
            run.run_until_killed(step)
            left_out = set(chance.sample(range(ROWS), 3))
            ever_left_out |= left_out
            run.restart(*settings)
        run.run_until_killed(chance.randint(4, 6))
        if seed % 2:
            run.folder.ledger.unlink()
            run.folder.ledger_files[1].unlink(missing_ok=True)
            repair(run.folder)
        if seed % 4 != 1:
            parent, run.folder = run.folder, RunFolder(run.folder.path.with_name("new"))
            config = run.config.model_copy(update={"output": str(run.folder.path)})
            branch(parent, config, chance.choice([0, *parent.numbered("checkpoints")][:4]))
        assert run.resume(*settings).coordinator.state == "finished"
        taken = Counter(run.query("SELECT epoch, row FROM groups WHERE state IN ('trained', 'no_signal')"))
        assert set(taken.values()) == {1}
        assert {(epoch, row) for epoch in (0,) for row in {*range(ROWS)} - ever_left_out} <= taken.keys()

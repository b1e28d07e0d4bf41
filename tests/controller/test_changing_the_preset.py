"""A run changes between supervised training and RL only when it holds no answers of the other kind."""

import pytest

from areal_bus import UserError, load_config
from areal_bus.controller.branching import branch
from areal_bus.controller.resuming import prepare_resume
from tests.controller.simulation import Faults, Simulation


@pytest.mark.parametrize(("before", "after"), [("sft", "grpo"), ("grpo", "sft")])
def test_a_resume_is_refused_and_a_branch_is_not(tmp_path, before, after):
    run = Simulation(tmp_path / "run", 0, Faults(), [f"algorithm.preset={before}"])
    run.run_to_the_end(stop_after_step=1)
    assert run.query("SELECT * FROM groups WHERE state = 'ready'")
    run.close()
    prepare_resume(run.config)
    with pytest.raises(UserError, match=f"answers of algorithm.preset={before}.*areal-bus branch"):
        prepare_resume(load_config(run.config, [f"algorithm.preset={after}"]))
    branched = load_config(run.config, [f"output={tmp_path / 'new'}"])
    branch(run.folder, branched, max(run.folder.numbered("checkpoints")))
    prepare_resume(load_config(branched, [f"algorithm.preset={after}"]))

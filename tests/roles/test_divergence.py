"""A run that diverges stops, says why, and keeps what it had."""

import math

import pytest

from tests.support.processes import until
from tests.support.runs import succeed


def spoil_the_weights_at(bad_step):
    from areal_bus.learning.learner import Learner

    take_step = Learner.step

    def step_and_spoil(self, batch, step, *arguments):
        metrics = take_step(self, batch, step, *arguments)
        if step == bad_step and self.ranks.rank == self.ranks.count - 1:
            weight = next(self.pretrained.parameters()).data
            (weight.to_local() if self.ranks.count > 1 else weight)[0, 0] = math.nan
        return metrics

    Learner.step = step_and_spoil


def skip_the_updates_of(steps):
    from areal_bus.learning.learner import Learner

    take_step, update = Learner.step, Learner._update

    def step_or_skip(self, batch, step, *arguments):
        self._update = lambda loss: update(self, math.nan if step in steps else loss)
        return take_step(self, batch, step, *arguments)

    Learner.step = step_or_skip


def start(run, *settings):
    return [run.controller("train.checkpoint_every=1", *settings), *map(run.worker, ("generator", "reward"))]


def newest(run, kind):
    return max(run.folder.numbered(kind))


@pytest.mark.parametrize("ranks", [1, 2])
def test_weights_that_are_not_finite_are_never_written(run, ranks):
    controller, *_ = start(run, f"train.ranks={ranks}")
    trainers = [run.worker("trainer", prepare=(spoil_the_weights_at, 3)) for _ in range(ranks)]
    assert controller.wait() == 1 and "the weights after step 3 are not finite" in controller.err
    assert all(trainer.wait() == 1 and "Traceback" not in trainer.err for trainer in trainers)
    assert newest(run, "weights") == newest(run, "checkpoints") == 2
    assert not run.folder.final.exists() and not list(run.folder.path.glob("staging/*/*"))


def test_a_streak_of_skipped_updates_is_counted_across_a_restart_and_gets_no_checkpoint(run):
    controller, *_ = start(run, "train={steps: 99, skip_steps: [4]}", "recovery.max_skipped_updates=4")
    skipping = skip_the_updates_of, range(3, 99)
    trainer = run.worker("trainer", prepare=(stop_short_of_step_6, skipping))
    run.wait_for_step(5)
    trainer.kill()
    run.worker("trainer", prepare=skipping)
    assert controller.wait() == 1 and "4 updates in a row, from step 3 to step 7" in controller.err
    assert newest(run, "checkpoints") == 2


def stop_short_of_step_6(prepare):
    from areal_bus_roles import trainer

    prepare[0](*prepare[1:])
    read = trainer.read_batch
    trainer.read_batch = lambda path: until(lambda: path.stem != "6") and read(path)


def test_a_checkpoint_waits_for_the_next_update_and_a_finish_in_a_streak_warns(run):
    roles = start(run, "train={steps: 4, checkpoint_every: 2}")
    succeed([*roles, run.worker("trainer", prepare=(skip_the_updates_of, {2, 4}))])
    assert list(run.folder.numbered("checkpoints")) == [3] and run.folder.final.exists()
    assert any("an update was skipped" in warning for warning in run.status().warnings)

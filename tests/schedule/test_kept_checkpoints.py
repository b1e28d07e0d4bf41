"""Which checkpoints stay."""

import random

import pytest

from areal_bus.config.load import default_config
from areal_bus.schedule.kept_checkpoints import Checkpoints


def checkpoints(keep):
    return Checkpoints(
        default_config([f"keep.checkpoints={keep}", "data.eval={first: a, second: b}"]), {}, []
    )


def result(step, accuracy, name="first", setup="same"):
    return {"step": step, "set": name, "accuracy": accuracy, "setup": setup}


@pytest.mark.parametrize("seed", range(20))
def test_the_last_the_multiples_and_the_best_stay_however_late_evaluations_come(seed):
    chance = random.Random(seed)
    last, every, best = chance.randint(1, 3), chance.choice([4, 10]), chance.randint(0, 2)
    kept = checkpoints({"last": last, "every": every, "best": best})
    steps, accuracy, running = range(2, 31, 2), {step: chance.random() for step in range(3, 31, 3)}, []
    for step in range(1, 31):
        kept.note_step({"step": step})
        running += [step] * (step in accuracy)
        if step in steps:
            kept.verified[step] = True
        while running and (step == 30 or chance.random() < 0.2):
            done = running.pop(0)
            kept.note_evaluation(result(done, 1 - accuracy[done], "second"))
            kept.note_evaluation(result(done, accuracy[done]))
        kept.drop_unwanted(running, may_diverge=step < 30)
    ranked = sorted(accuracy.keys() & steps, key=accuracy.get, reverse=True)
    assert kept.verified.keys() == {*steps[-last:], *ranked[:best], *range(every, 31, every)}


def test_one_that_is_not_verified_yet_displaces_none():
    kept = checkpoints({"last": 1})
    kept.verified = {1: True, 2: False}
    assert kept.drop_unwanted([], may_diverge=False) == []
    kept.verified[2] = True
    assert kept.drop_unwanted([], may_diverge=False) == [1]


def test_a_result_under_other_settings_does_not_displace_the_best():
    kept = checkpoints({"last": 1})
    kept.verified = dict.fromkeys(range(1, 5), True)
    for row in (result(1, 0.5), result(2, 0.4), result(3, 0.9, setup="easier"), result(4, None)):
        kept.note_evaluation(row)
    assert kept.drop_unwanted([], may_diverge=False) == [2]

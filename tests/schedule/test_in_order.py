"""A supervised run's batches depend on the order of its tasks alone."""

import random

import pytest

from areal_bus import Config
from areal_bus.schedule.buffer import Buffer, Rules, Slot

STEPS, BATCH = 6, 3


def rules(**staleness):
    settings = {"algorithm": {"preset": "sft"}, "train": {"steps": STEPS, "batch_size": BATCH}}
    return Rules.of(Config(model="m", output="o", data={"train": "t"}, staleness=staleness, **settings))


def is_too_long(position):
    return position % 5 == 2


@pytest.mark.parametrize(
    "staleness", [{"max": 0}, {"max": 2}, {"max": 1, "stragglers": "drop"}, {"max": None}]
)
def test_neither_delays_nor_lost_workers_nor_resumes_change_the_batches(staleness):
    for seed in range(40):
        chance, buffer, batches, admitted = random.Random(seed), Buffer(rules(**staleness)), [], 0
        for _ in range(5000):
            running, draw = list(buffer.running.oldest_first()), chance.random()
            version = max(buffer.released - chance.randint(0, 2), 0)
            if draw < 0.45 and buffer.has_room(version):
                admitted = max(admitted, buffer.admit(version).position + 1)
            elif 0.45 <= draw < 0.8 and running:
                slot = chance.choice(running)
                buffer.discard(slot) if is_too_long(slot.position) else buffer.finish(slot, slot.version)
            elif 0.8 <= draw < 0.87 and running:
                buffer.retry(chance.choice(running))
            elif 0.87 <= draw < 0.89:
                earlier, buffer = buffer, Buffer(buffer.rules, buffer.released, admitted)
                buffer.restore(earlier.ready.oldest_first(), [*running, *earlier._retries])
            elif release := buffer.release():
                assert not release.overdue
                batches.append([slot.position for slot in release.batch])
            if buffer.released == STEPS:
                break
        usable = [position for position in range(99) if not is_too_long(position)]
        assert batches == [usable[step * BATCH : (step + 1) * BATCH] for step in range(STEPS)]


def test_a_resume_with_a_smaller_buffer_does_not_wait_for_a_task_that_has_no_room():
    buffer = Buffer(rules(max=0), next_position=4)
    buffer.restore([Slot(position, 0, 0) for position in (1, 2, 3)], [Slot(0, 0, 0)])
    assert not buffer.has_room(0) and len(buffer.release().batch) == BATCH

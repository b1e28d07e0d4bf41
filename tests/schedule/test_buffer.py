"""Admission, and the order in which groups train."""

import pytest

from areal_bus.schedule.buffer import Buffer, Rules, Slot


def fill(buffer, version):
    slots = []
    while buffer.has_room(version):
        slots.append(buffer.admit(version))
    return slots


@pytest.mark.parametrize(
    ("max_lag", "steps", "size", "admitted"), [(0, 9, 99, 2), (2, 9, 99, 6), (2, 2, 99, 4), (None, 9, 7, 7)]
)
def test_admission_follows_equation_3(max_lag, steps, size, admitted):
    assert len(fill(Buffer(Rules(steps, 2, max_lag, "wait", size)), 0)) == admitted


def test_the_oldest_groups_train_first():
    buffer = Buffer(Rules(9, 2, 4, "wait", 99), released=2)
    for version in (2, 0, 2, 1):
        buffer.finish(buffer.admit(0), version)
    assert [slot.version for slot in buffer.release().batch] == [0, 1]


def test_a_resume_with_a_tighter_bound_requeues_the_groups_that_no_longer_fit():
    buffer = Buffer(Rules(9, 1, 1, "wait", 99), released=3, next_position=14)
    ready = [Slot(10, 0, 3), Slot(11, 0, 1), Slot(12, 0, 2)]
    assert buffer.restore(ready, lost=[Slot(13, 2, 3)]) == [Slot(11, 0, 1)]
    assert [buffer.release().batch[0].position for _ in range(2)] == [12, 10]
    assert [buffer.admit(5).lease for _ in range(3)] == ["g11.1", "g13.3", "g14.0"]

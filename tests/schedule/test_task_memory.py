import tracemalloc

import pytest

from areal_bus.records import Answer, Group
from areal_bus.schedule.metrics import GroupFigures
from areal_bus.schedule.task_memory import TaskMemory, outcome_of
from areal_bus.store.history import Outcome


def answer(reward, length=4, **fields):
    return Answer.of([1] * length, [0.0] * length, [0] * length, reward).model_copy(update=fields)


@pytest.mark.parametrize(
    ("answers", "outcome"),
    [
        ([answer(0, 2), answer(1, 5)], (True, 3.5)),
        ([answer(0.3), answer(0.1 + 0.2)], (False, 4)),
        ([answer(None, 9, truncated=True)] * 2, (False, 9)),
        ([answer(None, 10, truncated=True), answer(1)], (False, 7)),
        ([answer(None, error="the judge is down"), answer(1)], (None, 4)),
        ([answer(None, error="the judge is down"), answer(1), answer(1)], (False, 4)),
        ([answer(0, ungraded=True)] * 2, (None, 4)),
        ([answer(1)], (None, 4)),
        ([], None),
    ],
)
def test_a_group_says_whether_its_task_gives_a_signal_and_how_long_all_its_answers_are(answers, outcome):
    assert outcome_of(GroupFigures.of(Group(answers=answers))) == outcome


def test_a_streak_grows_without_a_signal_and_ends_with_one():
    memory, streaks = TaskMemory(), []
    for has_signal in (False, False, None, True, False):
        memory.note("math/7", Outcome(has_signal, 1))
        streaks.append(memory.streak("math/7"))
    assert streaks == [1, 2, 2, 0, 1]
    assert memory.streak(7) == memory.streak("math/6") == memory.streak("math/8") == 0


def test_the_chance_of_a_signal_is_guessed_at_first_and_then_counted_in_each_source():
    memory = TaskMemory()
    for key in ("math/0", "code/0"):
        memory.note(key, Outcome(False, 1))
    assert memory.relative_chance("math/0") == 1 / 2 and memory.relative_chance("math/1") == 1
    for row in range(1, 10):
        for has_signal in (False, None, row == 1):
            memory.note(f"math/{row}", Outcome(has_signal, 1))
    assert memory.relative_chance("math/0") == pytest.approx((1 + 0.5) / (9 + 1))
    assert memory.relative_chance("math/2") == pytest.approx(memory.relative_chance("math/0") / 2)
    assert memory.relative_chance("math/1") == 1 and memory.relative_chance("code/0") == 1 / 2


def test_a_length_follows_the_newest_groups():
    memory = TaskMemory()
    for length in (100, 200, 0, 50):
        memory.note(3, Outcome(True, length))
    assert [memory.length(key) for key in (2, 3, 4, "code/3")] == [None, 100, None, None]


def test_memory_is_bounded_by_the_rows():
    memory = TaskMemory()
    tracemalloc.start()
    for _ in range(300):
        for row in range(0, 1_000_000, 50_000):
            memory.note(row, Outcome(False, 10))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 6_000_000 and memory.streak(0) == 254

"""Tasks that are known to be long start first, and that changes nothing about what is trained."""

import heapq
import random
import statistics

import pytest

from areal_bus.events import Heartbeat
from areal_bus.schedule.buffer import Buffer, Rules, Slot
from areal_bus.schedule.dispatch import Dispatcher
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.workers import Worker, Workers

BATCH, STEPS = 8, 30


def length_of(seed, position):
    return 100 * random.Random(f"{seed}/{position}").lognormvariate(0, 1)


def play(seed, knows, stragglers="wait", long_tokens=10, capacity=6):
    """One generator samples a token a tick for each group. Returns the positions as started, and trained."""
    lengths = Lengths(
        long_tokens, lambda slot: length_of(seed, slot.position) if knows(slot.position) else None
    )
    lengths.note(100)
    buffer, workers = Buffer(Rules(10 * STEPS, BATCH, 1, stragglers, 2 * BATCH)), Workers(lambda: 0, 9, 9)
    dispatcher = Dispatcher(buffer, workers, Evaluations({}, 1), 1, lengths=lengths)
    workers.join(Worker("one", "generator"))
    now, running, started, trained = 0, [], [], []
    while buffer.released < STEPS:
        workers.hear("one", Heartbeat(ready=True, version=buffer.released, capacity=capacity))
        for _, slot in dispatcher.assignments():
            started.append(slot.position)
            heapq.heappush(running, (now + length_of(seed, slot.position), slot.lease))
        if release := dispatcher.release():
            trained += [slot.position for slot in release.batch]
        else:
            now, lease = heapq.heappop(running)
            if slot := dispatcher.settle("one", lease, Slot):  # or it was overdue
                buffer.finish(slot, slot.version)
    return started, trained


def batches(positions):
    return [positions[start : start + BATCH] for start in range(0, STEPS * BATCH, BATCH)]


@pytest.mark.parametrize("seed", range(3))
def test_each_batchs_worth_of_tasks_starts_longest_first(seed):
    started, _ = play(seed, knows=lambda _: True)
    in_order = batches(range(len(started)))
    assert batches(started) == [sorted(batch, key=lambda p: -length_of(seed, p)) for batch in in_order]


@pytest.mark.parametrize("stragglers", ["wait", "drop", "keep"])
def test_no_task_is_put_off_beyond_its_batchs_worth_even_if_some_lengths_are_unknown(stragglers):
    started, _ = play(0, lambda position: position % 3, stragglers)
    assert started != sorted(started)
    assert list(map(sorted, batches(started))) == list(map(list, batches(range(len(started)))))


@pytest.mark.parametrize(("knows", "long_tokens"), [(False, 10), (True, 10_000), (True, None)])
def test_tasks_keep_their_order_while_lengths_are_unknown_or_short(knows, long_tokens):
    started, _ = play(0, lambda _: knows, long_tokens=long_tokens)
    assert started == list(range(len(started)))


def test_tasks_keep_their_order_if_all_can_start_at_once():
    started, _ = play(0, lambda _: True, capacity=2 * BATCH)
    assert started == list(range(len(started)))


def test_the_trained_answers_do_not_lean_short():
    def share_of_the_datas_mean(knows, stragglers):
        trained, data = [], []
        for seed in range(8):
            trained += [length_of(seed, position) for position in play(seed, lambda _: knows, stragglers)[1]]
            data += [length_of(seed, position) for position in range(STEPS * BATCH)]
        return statistics.fmean(trained) / statistics.fmean(data)

    assert share_of_the_datas_mean(True, "wait") == pytest.approx(1, abs=0.01)
    # Dropping stragglers does lean short, and less so when the long ones have started first.
    assert share_of_the_datas_mean(False, "drop") < share_of_the_datas_mean(True, "drop") < 0.95


def test_an_answer_whose_group_is_delivered_before_its_end_is_heard_counts_as_long():
    lengths, workers = Lengths(100, lambda _: None), Workers(lambda: 0, 9, 9)
    dispatcher = Dispatcher(
        Buffer(Rules(1, 1, 0, "wait", 1)), workers, Evaluations({}, 1), 1, lengths=lengths
    )
    workers.join(Worker("one", "generator"))
    workers.hear("one", Heartbeat(ready=True, version=0, capacity=1, lengths={"g0/0": 500}))
    ((_, slot),) = dispatcher.assignments()
    assert not lengths.are_long and dispatcher.settle("one", slot.lease, Slot) and lengths.are_long

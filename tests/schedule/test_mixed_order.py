import math
import random
from collections import Counter

import pytest

from areal_bus.config.load import default_config
from areal_bus.schedule.mixed_order import GivenTask, MixedOrder, SourcePicker
from areal_bus.store.data_record import source_and_row

ROWS = {"a": range(7), "b": [0, 2, 3, 5], "c": range(30)}


def order_of(weights, *settings, given=()):
    mix = [f"data.train.{name}={{path: {name}.jsonl, weight: {weight}}}" for name, weight in weights.items()]
    config = default_config([*mix, "train.batch_size=4", *settings])
    return MixedOrder(config, {name: ROWS[name] for name in weights}, given)


def take(order, positions):
    return [order.pick(position, 1 + position // 4) for position in positions]


def as_given(picks):
    return [GivenTask(position, pick.epoch, pick.key, 1) for position, pick in enumerate(picks)]


def of_source(picks, name):
    return [(pick.epoch, source_and_row(pick.key)[1]) for pick in picks if pick.key.startswith(f"{name}/")]


@pytest.mark.parametrize("seed", range(30))
def test_each_batch_is_within_one_task_of_the_shares_and_the_rounding_evens_out(seed):
    chance = random.Random(seed)
    size, weights = (
        chance.choice([1, 2, 3, 8, 50]),
        [chance.random() ** 3 for _ in range(chance.randint(1, 5))],
    )
    shares = {str(name): weight / sum(weights) for name, weight in enumerate([*weights, 0])}
    picker, total = SourcePicker(seed, size), Counter()
    for batch in range(100):
        counts = Counter(picker.source(batch * size + place, shares) for place in range(size))
        total += counts
        for name, share in shares.items():
            assert math.floor(share * size) <= counts[name] <= math.ceil(share * size)
            assert abs(total[name] - share * size * (batch + 1)) < 4


def test_each_source_takes_every_row_once_in_each_of_its_own_shuffled_epochs():
    picks = take(order_of({"a": 1, "b": 1}), range(56))
    for name in "ab":
        taken, size = of_source(picks, name), len(ROWS[name])
        epochs = [taken[start : start + size] for start in range(0, 28, size)]
        for number, epoch in enumerate(epochs):
            assert sorted(epoch) == [(number, row) for row in ROWS[name]]
        assert len({tuple(row for _, row in epoch) for epoch in epochs}) > 1
    joined = [f"{name}/{row}" for name in "ab" for row in ROWS[name]]
    assert all(joined[pick.task] == pick.key for pick in picks)


def test_the_order_depends_on_the_seed_and_not_on_how_the_sources_are_listed():
    def keys(*arguments):
        return [pick.key for pick in take(order_of(*arguments), range(40))]

    assert keys({"a": 1, "c": 2}) == keys({"c": 2, "a": 1}) != keys({"a": 1, "c": 2}, "seed=1")


def test_a_source_that_is_not_shuffled_goes_in_the_order_of_its_file():
    picks = take(order_of({"a": 1, "b": 1}, "data.train.b.shuffle=false"), range(10))
    assert of_source(picks, "b") == [(0, 0), (0, 2), (0, 3), (0, 5), (1, 0)]


def test_weights_are_interpolated_between_their_steps_and_constant_outside_them():
    picks = take(order_of({"a": "{2: 4, 6: 0}", "c": "{2: 0, 6: 4}"}), range(32))
    assert [len(of_source(picks[start : start + 4], "c")) for start in range(0, 32, 4)] == [
        0,
        0,
        1,
        2,
        3,
        4,
        4,
        4,
    ]


@pytest.mark.parametrize("stop", [0, 1, 6, 23])
def test_a_resumed_order_is_the_uninterrupted_one(stop):
    weights = {"a": 2, "b": "{0: 0, 9: 3}", "c": 0.7}
    whole = take(order_of(weights), range(60))
    assert take(order_of(weights, given=as_given(whole[:stop])), range(stop, 60)) == whole[stop:]


def test_a_retry_keeps_its_task_whatever_the_step_and_also_after_a_restart():
    order = order_of({"a": "{1: 1, 2: 0}", "b": "{1: 0, 2: 1}"})
    first = order.pick(0, 1)
    assert order.pick(0, 5) == first
    running = [GivenTask(0, first.epoch, first.key, None)]
    assert order_of({"a": 0, "b": 1}, given=running).pick(0, 5) == first
    assert order_of({"b": 1}, given=running).pick(0, 5).key.startswith("b/")


def test_new_weights_apply_at_once_and_each_source_goes_on_where_it_was():
    before = take(order_of({"a": 3, "b": 1}), range(20))
    without_b = take(order_of({"a": 1, "c": 3}, given=as_given(before)), range(20, 40))
    after = take(order_of({"a": 1, "b": 3}, given=as_given(before + without_b)), range(40, 60))
    assert (len(of_source(without_b[:4], "c")), len(of_source(after[:4], "b"))) == (3, 3)
    for name, count in (("a", 25), ("b", 20), ("c", 15)):
        alone = take(order_of({name: 1}), range(count))
        assert of_source(before + without_b + after, name) == of_source(alone, name)


def test_steps_whose_record_was_lost_count_as_having_had_their_tasks():
    whole = take(order_of({"a": 3, "c": 1}), range(20))
    lost = [GivenTask(position, None, None, 1) for position in range(4)]
    assert take(order_of({"a": 3, "c": 1}, given=lost + as_given(whole)[4:8]), range(8, 20)) == whole[8:]

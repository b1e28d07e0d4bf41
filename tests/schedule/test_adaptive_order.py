import random
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

from areal_bus import UserError
from areal_bus.config.load import default_config
from areal_bus.schedule.adaptive_order import LONGEST_GAP, AdaptiveOrder
from areal_bus.schedule.buffer import Slot
from areal_bus.schedule.data_order import DataOrder
from areal_bus.schedule.history import History
from areal_bus.schedule.mixed_order import GivenTask, MixedOrder, source_orders
from areal_bus.schedule.task_memory import TaskMemory
from areal_bus.store.history import Outcome

MIX = "data.train={a: {path: a.jsonl, weight: 3}, b: {path: b.jsonl, weight: 1}}"
ROWS = {"a": range(40), "b": range(1, 60, 2)}


def history(next_position=0, lost=()):
    return History(0, {}, [], {}, 0, 0, next_position, [], {}, [Slot(at, 0, 0) for at in lost], [], [])


def adaptive(*settings, rows=40, memory=None, given=(), past=None):
    config = default_config(["output=run", "data.sampling=adaptive", *settings])
    orders = source_orders(config, ROWS) if config.data.mix else {"": DataOrder(rows, config.seed, True)}
    memory = memory or TaskMemory()
    return AdaptiveOrder(config, orders, memory, given, past or history()), memory


def play(order, memory, positions, has_signal):
    picks = []
    for position in positions:
        picks.append(pick := order.pick(position, 1))
        memory.note(pick.key, Outcome(has_signal(pick), 1))
        assert order.pick(position, 1) == pick
        order.forget(position)
    return picks


def test_while_every_task_gives_a_signal_the_order_is_the_uniform_one():
    mixed = MixedOrder(default_config(["output=run", MIX]), ROWS)
    for uniform, settings in ((DataOrder(40, 0, True), []), (mixed, [MIX])):
        order, memory = adaptive(*settings)
        assert play(order, memory, range(300), lambda _: True) == [uniform.pick(at, 1) for at in range(300)]
        assert order.take_metrics()["skipped_share"] == 0


@pytest.mark.parametrize("seed", range(10))
def test_no_task_waits_longer_than_the_longest_gap_or_at_all_after_a_signal(seed):
    chance, signals = random.Random(seed), {}
    odds = [chance.choice([0, 0, 0.1, 0.5, 1]) for _ in range(chance.randint(1, 30))]

    def has_signal(pick):
        return signals.setdefault(pick[:2], chance.random() < odds[pick.key])

    picks, epochs = (
        play(*adaptive(f"seed={seed}", rows=len(odds)), range(2000), has_signal),
        defaultdict(list),
    )
    for pick in picks:
        epochs[pick.key].append(pick.epoch)
    for key in range(len(odds)):
        assert epochs[key][0] == 0 and picks[-1].epoch - epochs[key][-1] <= LONGEST_GAP
        for before, after in pairwise(epochs[key]):
            assert 1 <= after - before <= (1 if signals[before, key] else LONGEST_GAP)


def test_tasks_with_no_signal_are_tried_seldom_and_evenly_and_the_metric_says_so():
    order, memory = adaptive(rows=1000)
    play(order, memory, range(10_000), lambda pick: pick.key % 2)
    order.take_metrics()
    picks = play(order, memory, range(10_000, 18_500), lambda pick: pick.key % 2)
    by_epoch = Counter(pick.epoch for pick in picks if not pick.key % 2)
    assert by_epoch.total() == pytest.approx(500, abs=10) and max(by_epoch.values()) < 50
    assert order.take_metrics() == {"skipped_share": pytest.approx(15 / 32, abs=0.01)}
    assert order.take_metrics() == {"skipped_share": None}


def test_where_tasks_with_no_signal_seldom_recover_most_are_skipped_in_the_second_epoch():
    picks = play(*adaptive(rows=1000), range(2000), lambda pick: pick.key % 2)
    second = Counter(pick.key % 2 for pick in picks if pick.epoch == 1)
    assert second[1] == 500 and second[0] < 50


def test_where_a_group_with_no_signal_is_only_bad_luck_next_to_nothing_is_skipped():
    chance, (order, memory) = random.Random(0), adaptive(rows=1000)
    play(order, memory, range(10_000), lambda _: chance.random() < 0.5)
    assert order.take_metrics()["skipped_share"] < 0.01


@pytest.mark.parametrize("gap", [2, 4, 8])
def test_tasks_that_give_a_signal_now_and_then_are_tried_about_as_often_as_they_give_one(gap):
    chance = random.Random(gap)
    picks = play(*adaptive(rows=2000), range(4000), lambda p: p.key % 2 or chance.random() < p.epoch / gap)
    second = Counter(pick.key % 2 for pick in picks if pick.epoch == 1)
    assert second[0] / second[1] == pytest.approx(1 / gap, rel=0.35)


def test_the_seed_decides_when_a_task_comes_back():
    def epochs(seed):
        return sorted(pick[:2] for pick in play(*adaptive(f"seed={seed}"), range(200), lambda _: False))

    assert epochs(1) == epochs(1) != epochs(2)


def test_a_source_keeps_its_share_though_none_of_its_tasks_gives_a_signal():
    order, memory = adaptive(MIX)
    picks = play(order, memory, range(1600), lambda pick: pick.key[0] == "a")
    assert Counter(pick.key[0] for pick in picks) == {"a": 1200, "b": 400}
    metrics = order.take_metrics()
    assert metrics["source/a/skipped_share"] == 0 and metrics["source/b/skipped_share"] > 0.85


def test_a_source_may_have_its_own_sampling():
    order, memory = adaptive(MIX, "data.train.a.sampling=uniform")
    play(order, memory, range(800), lambda _: False)
    metrics = order.take_metrics()
    assert metrics["source/a/skipped_share"] == 0 < metrics["source/b/skipped_share"]


@pytest.mark.parametrize("settings", [[], [MIX]])
@pytest.mark.parametrize("stop", [0, 7, 40, 133])
def test_a_resumed_order_goes_on_as_the_first_would_have(settings, stop):
    def has_signal(pick):
        return pick.task % 3 == 0

    whole = play(*adaptive(*settings), range(300), has_signal)
    order, memory = adaptive(*settings)
    before, lost = play(order, memory, range(stop), has_signal), range(0, stop, 5)
    given = [GivenTask(at, pick.epoch, pick.key, None, at in lost) for at, pick in enumerate(before)]
    order, _ = adaptive(*settings, memory=memory, given=given, past=history(stop, lost))
    assert [order.pick(at, 1) for at in lost] == [whole[at] for at in lost]
    assert play(order, memory, range(stop, 300), has_signal) == whole[stop:]


def test_a_lost_group_of_a_source_that_is_switched_off_gets_another_task():
    given = [GivenTask(0, 0, "b/1", None, True), GivenTask(1, 0, "gone/1", None, True)]
    order, _ = adaptive(MIX, "data.train.b.weight=0", given=given, past=history(2, [0, 1]))
    assert [order.pick(at, 1).key[0] for at in (0, 1)] == ["a", "a"]


def test_a_pick_looks_at_few_tasks_though_none_of_a_million_gives_a_signal():
    class Exhausted(TaskMemory):
        asked = 0

        def streak(self, key):
            self.asked += 1
            return 255

    order, memory = adaptive(rows=1_000_000, memory=Exhausted())
    assert len({order.pick(position, 1) for position in range(1000)}) == 1000
    assert memory.asked < 1000 * LONGEST_GAP * 1.2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["rollout.group_size=1"], "raise rollout.group_size"),
        (["algorithm.preset=sft"], "goes by rewards"),
        (["algorithm.preset=distill", "teacher.model=big"], "goes by rewards"),
        (["algorithm.teacher_weight=1", "teacher.model=big"], "with a teacher"),
        (["algorithm.preset=areal"], "with algorithm.advantage=batch"),
        (["algorithm.preset=ppo"], "with algorithm.advantage=gae"),
        (
            [MIX, "data.sampling=uniform", "data.train.b.sampling=adaptive", "rollout.group_size=1"],
            "train.b.",
        ),
        (["data.eval={held: {path: a.jsonl, sampling: adaptive}}"], 'unknown setting "sampling"'),
    ],
)
def test_it_is_refused_where_it_would_have_no_effect_or_do_harm(settings, reason):
    with pytest.raises(UserError, match=reason):
        adaptive(*settings)


def test_any_baseline_will_do_if_groups_with_no_signal_are_dropped_anyway():
    order, memory = adaptive("algorithm={preset: areal, refill: true}")
    assert play(order, memory, range(100), lambda _: False)[-1].epoch > 3

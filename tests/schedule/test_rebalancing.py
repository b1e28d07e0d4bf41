"""The choice of a split, in a loop with a cluster that is not quite as the rule assumes."""

import itertools
import random
from dataclasses import dataclass, replace

import pytest

from areal_bus.schedule.rebalancing import Measured, Rebalancer
from areal_bus.schedule.splits import Devices, possible_splits

SEEDS = range(40)
CHANGE_S = 60.0


@dataclass(frozen=True)
class Work:
    """A step of about 100 s, of which `training` is the trainer's part of the device time."""

    devices: int
    training: float
    elasticity: float = 1.0  # below 1, more generators help less than in proportion
    fullness: float = 1.0  # how quickly generators empty when they are held back
    overhead_s: float = 3.0
    rank_cost_s: float = 0.0  # what each rank adds to a step
    tokens: int = 10_000

    def sides(self, ranks):
        generators = (self.devices - ranks) / self.devices
        training_s = 100 * self.training * self.devices / ranks + self.overhead_s + self.rank_cost_s * ranks
        return training_s, 100 * ((1 - self.training) / generators) ** self.elasticity

    def seconds(self, ranks):
        return max(self.sides(ranks))

    @property
    def best_seconds(self):
        return min(map(self.seconds, range(1, self.devices)))

    def measure(self, ranks, rng, noise):
        training_s, generating_s = (side * rng.lognormvariate(0, noise) for side in self.sides(ranks))
        seconds = max(training_s, generating_s)
        full_s = seconds * (generating_s / seconds) ** self.fullness
        held_back_s = seconds if training_s > generating_s else 0
        return Measured(seconds, self.tokens, training_s, seconds, full_s, held_back_s)


def random_work(rng):
    devices = rng.choice([4, 8, 32, 128])
    return Work(devices, rng.uniform(0.1, 0.6), rng.uniform(0.5, 1), rng.uniform(1, 4))


def follow(work_at, steps, seed=0, noise=0.0, ranks=None, change_s=CHANGE_S, lends=False):
    """Each change as its step and new ranks, after the start; and the run's seconds."""
    rng, devices = random.Random(seed), work_at(0).devices
    history, seconds = [(0, ranks or devices // 4)], 0.0
    splits = {ranks: devices - ranks for ranks in range(1, devices)}
    rebalancer = Rebalancer(splits, history[0][1], 5, change_s, lends)
    for step in range(1, steps + 1):
        measured = work_at(step).measure(rebalancer.ranks, rng, noise)
        seconds += measured.seconds
        if change := rebalancer.observe(measured, steps - step):
            assert change.ranks in splits and change.ranks != rebalancer.ranks and change.reason
            history.append((step, change.ranks))
            rebalancer.start_over(change.ranks, change_s)
            seconds += change_s
    return history, seconds


def steadily(work):
    return lambda _: work


def reversals(history):
    moves = [after > before for (_, before), (_, after) in itertools.pairwise(history)]
    return sum(first != second for first, second in itertools.pairwise(moves))


def test_steady_work_finds_a_good_split_early_and_then_keeps_it():
    for seed in SEEDS:
        work = random_work(random.Random(seed))
        history, _ = follow(steadily(work), 1000)
        assert len(history) <= 5 and history[-1][0] < 150, (work, history)
        assert work.seconds(history[-1][1]) < 1.2 * work.best_seconds, (work, history)


@pytest.mark.parametrize("noise", [0.05, 0.2])
def test_noise_does_not_make_the_split_oscillate(noise):
    for seed in SEEDS:
        work = random_work(random.Random(seed))
        history, seconds = follow(steadily(work), 1000, seed, noise)
        _, left_alone = follow(steadily(work), 1000, seed, noise, change_s=1e9)
        assert reversals(history) <= 3 and len(history) <= 8, (work, history)
        assert seconds < 1.03 * left_alone, (work, history)


@pytest.mark.parametrize("first, last", [(0.15, 0.6), (0.6, 0.15)])
def test_the_split_follows_work_that_drifts(first, last):
    for seed in SEEDS:
        work = random_work(random.Random(seed))

        def work_at(step, work=work):
            return replace(work, training=first + (last - first) * step / 1000)

        history, seconds = follow(work_at, 1000, seed, 0.03, round(first * work.devices))
        best = sum(100 * work_at(step).best_seconds for step in range(50, 1000, 100))
        assert reversals(history) <= len(history) // 2 + 1 and seconds < 1.2 * best, (work, history)


def test_the_split_follows_a_sudden_change_and_its_end():
    for seed in SEEDS:
        calm = replace(random_work(random.Random(seed)), training=0.2)
        heavy = replace(calm, training=0.55)
        history, _ = follow(lambda step, works=(calm, heavy, calm, calm): works[step // 300], 900, seed, 0.03)
        for end, work in ((299, calm), (599, heavy), (900, calm)):
            ranks = [ranks for step, ranks in history if step <= end][-1]
            assert work.seconds(ranks) < 1.2 * work.best_seconds, (work, history)


@pytest.mark.parametrize("period", [3, 10, 20, 40])
def test_work_that_swings_back_and_forth_is_not_chased(period):
    works = Work(32, 0.15), Work(32, 0.5)
    history, _ = follow(lambda step: works[step // period % 2], 3000)
    assert len(history) <= 12, history


def test_a_change_that_slows_the_run_is_undone_and_not_tried_again():
    history, _ = follow(steadily(Work(8, 0.4, rank_cost_s=120)), 1000)
    assert [ranks for _, ranks in history] == [2, 4, 2]


def test_answers_that_go_on_growing_are_not_blamed_on_a_change():
    rebalancer, chosen = Rebalancer({1: 3, 2: 2, 3: 1}, 2, 5, CHANGE_S), []
    for step in range(100):
        seconds = 200 * 1.05**step / (4 - rebalancer.ranks)
        measured = Measured(seconds, 1000, 60 / rebalancer.ranks, seconds, seconds, 0)
        if change := rebalancer.observe(measured, 1000):
            rebalancer.start_over(change.ranks)
            chosen.append(change.ranks)
    assert chosen == [1]


def test_a_change_must_repay_its_cost_in_the_steps_that_remain():
    work = Work(8, 0.36)
    assert len(follow(steadily(work), 19, change_s=200)[0]) == 1
    assert len(follow(steadily(work), 100, change_s=200)[0]) == 2


def test_a_trainer_that_lends_its_devices_is_shrunk_only_for_a_large_gain():
    slight, large = Work(32, 0.17), Work(8, 0.1)
    assert len(follow(steadily(slight), 200)[0]) > 1
    assert len(follow(steadily(slight), 200, lends=True)[0]) == 1
    assert follow(steadily(large), 200, ranks=4, lends=True)[0][-1][1] == 1


def test_a_trainer_that_waits_for_something_else_keeps_its_ranks():
    rebalancer = Rebalancer({1: 7, 2: 6, 3: 5}, 2, 5, CHANGE_S)
    assert not any(rebalancer.observe(Measured(100, 1000, 20, 30, 5, 70), 1000) for _ in range(100))


def test_sides_that_take_turns_get_the_split_with_the_shortest_sum():
    rebalancer = Rebalancer({ranks: 12 - ranks for ranks in range(1, 12)}, 1, 1, CHANGE_S)
    step = Measured(100 + 400 / 11, 1000, 100, 400 / 11, 10, 100)  # generating is four times the work
    assert next(filter(None, (rebalancer.observe(step, 1000) for _ in range(10)))).ranks == 4


def test_splits_leave_a_generator_and_no_idle_device():
    two = [Devices(0, 4), Devices(4, 4)]
    assert possible_splits(two, 2, 1) == {ranks: 8 - ranks for ranks in range(1, 8)}
    assert min(possible_splits(two, 4, 3)) == 3
    paired = [node._replace(per_generator=2) for node in two]
    assert possible_splits(paired, 1, 1) == {1: 3, 2: 3, 4: 2, 6: 1}


def test_the_trainer_grows_only_up_to_a_node_that_is_lost_or_lacks_the_run_folder():
    assert possible_splits([Devices(0, 2), Devices(4, 2)], 1, 1) == {1: 3, 2: 2}
    nodes = [Devices(0, 2), Devices(2, 2, may_train=False), Devices(4, 2)]
    assert possible_splits(nodes, 1, 1) == {1: 5, 2: 4}

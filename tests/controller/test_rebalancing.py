"""Changes of the split in simulated runs, with nodes that hear of them late and everything else failing."""

from contextlib import closing

import pytest

from areal_bus import events
from areal_bus.observe.status_text import status_lines
from areal_bus.schedule.rebalancing import Change, Rebalancer
from areal_bus.schedule.splits import Devices
from tests.controller.simulation import LEASE_TICKS, Faults, Simulation
from tests.controller.test_coordinator import ALL_FAULTS, audit
from tests.controller.workers import Generator, RewardWorker, TrainerRank

SETTINGS = ["cluster.rebalance=true", "train.steps=12", "train.checkpoint_every=5"]


class Rank(TrainerRank):
    leaving, leaving_ticks = False, 0

    def work(self):
        """As the watchdog does, it gives up on a team that cannot checkpoint."""
        super().work()
        self.leaving_ticks += self.leaving
        if self.leaving_ticks > 6 * LEASE_TICKS:
            self.run.kill(self)

    def heartbeat(self):
        return super().heartbeat().model_copy(update={"leaving": self.leaving})


class Node:
    """What launch/movable.py does."""

    def __init__(self, run, first):
        self.run, self.devices, self.split, self.own = run, Devices(first, 2), None, []

    def tick(self):
        run = self.run
        fails = (
            self.split and self.split.ranks in run.ranks_that_fail and self.devices.ranks(self.split.ranks)
        )
        if not self.split or run.random.random() < 0.6:
            self.ask("out of memory" if fails else None)
        self.own = [worker for worker in self.own if worker.name in run.workers]
        ranks, generators = (
            [worker for worker in self.own if type(worker) is kind] for kind in (Rank, Generator)
        )
        for surplus in generators[self.devices.generators(self.split.ranks) :]:
            self.end(surplus)
        is_free = not any(rank.leaving for rank in ranks) and not fails
        if is_free and len(ranks) < self.devices.ranks(self.split.ranks):
            self.own.append(run.start(Rank))
        if is_free and len(generators) < self.devices.generators(self.split.ranks):
            self.own.append(run.start(Generator))

    def ask(self, failure):
        offer = events.OfferDevices(
            first=self.devices.first,
            devices=self.devices.number,
            per_generator=1,
            may_train=True,
            fewest_ranks=1,
            lends=False,
            notes=[],
            split=self.split.number if self.split else None,
            failure=failure,
        )
        old, self.split = self.split, self.run.coordinator.rebalancing.hear(offer, True)
        if old and (old.number, old.ranks) != (self.split.number, self.split.ranks):
            for rank in (worker for worker in self.own if type(worker) is Rank):
                rank.leaving = True
                if not rank.place:
                    self.end(rank)

    def end(self, worker):
        worker.send(events.Goodbye(error=None))
        self.run.workers.pop(worker.name, None)


class MovableRun(Simulation):
    ranks_that_fail = ()

    def __init__(self, path, seed=0, faults=None):
        super().__init__(path, seed, faults or Faults(), SETTINGS)
        self.nodes = [Node(self, 0), Node(self, 2)]

    def start(self, kind):
        worker = kind(self, next(self.pids))
        self.workers[worker.name] = worker
        return worker

    def replace_dead_workers(self):
        if not any(type(worker) is RewardWorker for worker in self.workers.values()):
            self.start(RewardWorker)
        for node in self.nodes:
            node.tick()

    @property
    def changes(self):
        return self.status().split.changes

    def run_until(self, condition):
        while not condition():
            assert not self.coordinator.ended
            self.tick()


@pytest.fixture
def restless(monkeypatch):
    """Every step asks for the next number of ranks, and the last for the first."""

    def observe(self, step, steps_left):
        others = sorted(self.splits.keys() - {self.ranks}, key=lambda ranks: (ranks < self.ranks, ranks))
        return Change(others[0], "of a whim") if others else None

    monkeypatch.setattr(Rebalancer, "observe", observe)


@pytest.fixture
def three_ranks(monkeypatch):
    def observe(self, step, steps_left):
        return Change(3, "the trainer is slow") if 3 in self.splits and self.ranks != 3 else None

    monkeypatch.setattr(Rebalancer, "observe", observe)


@pytest.mark.parametrize("seed", range(3))
def test_a_change_replays_no_step_and_is_no_crash(tmp_path, restless, seed):
    with closing(MovableRun(tmp_path, seed).run_to_the_end()) as run:
        audit(run)
        assert {change.ranks for change in run.changes} >= {2, 3}
        assert not run.seen["replayed step"] and not run.coordinator.training._crashes


@pytest.mark.parametrize("seed", range(6))
def test_no_group_is_lost_when_anything_fails_in_the_middle_of_a_change(tmp_path, restless, seed):
    with closing(MovableRun(tmp_path, seed, ALL_FAULTS).run_to_the_end()) as run:
        audit(run)
        assert run.changes


def test_a_split_that_the_trainer_fails_on_is_undone_and_not_tried_again(tmp_path, three_ranks):
    with closing(MovableRun(tmp_path)) as run:
        run.ranks_that_fail = (3,)
        audit(run.run_to_the_end())
        assert [change.ranks for change in run.changes] == [3, 1]
        assert "the trainer failed with 3 ranks: out of memory" in "\n".join(status_lines(run.status()))


def test_the_run_goes_back_to_its_first_split_when_a_node_with_new_ranks_is_lost(tmp_path, three_ranks):
    with closing(MovableRun(tmp_path)) as run:
        run.run_until(lambda: run.changes and run.changes[0].has_trained)
        for worker in run.nodes.pop().own:
            run.workers.pop(worker.name, None)
        audit(run.run_to_the_end())
        assert run.changes[1].ranks == 1 and "cannot run 3 ranks" in run.changes[1].reason


@pytest.mark.parametrize(
    "setting, ranks", [("seed=0", 3), ("train.ranks=2", 2), ("cluster.rebalance=false", 1)]
)
def test_a_resume_keeps_the_split_unless_the_settings_say_otherwise(tmp_path, three_ranks, setting, ranks):
    with closing(MovableRun(tmp_path)) as run:
        run.run_until(lambda: run.changes)
        run.restart(*SETTINGS, setting)
        run.nodes = [Node(run, 0), Node(run, 2)]
        run.run_until(lambda: run.coordinator.team.members)
        assert len(run.coordinator.team.members) == run.status().ranks == ranks


def test_status_says_that_roles_started_by_hand_do_not_move(tmp_path):
    with closing(Simulation(tmp_path, 0, Faults(), SETTINGS)) as run:
        for _ in range(LEASE_TICKS - 1):  # in which a supervisor may still be heard from
            run.tick()
            assert not run.coordinator.rebalancing.warnings
        for _ in range(2 * LEASE_TICKS + 1):
            run.tick()
        (warning,) = (text for text in run.status().warnings if "cluster.rebalance" in text)
        assert "no effect on roles that were started by hand" in warning and "share a GPU" in warning

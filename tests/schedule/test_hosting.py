"""Answers that are spread, moved, lent and continued. `World.audit` checks the loads at every tick."""

import math
from collections import Counter

import pytest

from areal_bus.events import Heartbeat
from areal_bus.schedule import balancing
from areal_bus.schedule.buffer import Buffer, Rules
from areal_bus.schedule.dispatch import Dispatcher
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.pace import Pace
from areal_bus.schedule.workers import Worker, Workers
from tests.controller.moving_workers import MovingGenerator
from tests.controller.simulation import LEASE_TICKS, Faults
from tests.schedule.moving_world import World

FAULTS = Faults(loss=0.05, repeat=0.1, longest_delay=2, no_signal=0.15, worker_death=0.04, worker_freeze=0.02)
RARE_CASES = "Move", "HostLost", "guest", "lent answer", "lost guest", "continued answer", "admitted early"


def worlds(count, faults=FAULTS, **options):
    """Also returns how often each rare case and each fate occurred."""
    played, seen = [World(seed, faults, **options).play() for seed in range(count)], Counter()
    for world in played:
        assert sorted(position for position, _ in world.fates) == sorted(world.admitted)
        assert set(world.scores) <= {1.0}, "an evaluation's answer had tokens of another version"
        require_nothing_left(world)
        seen += world.seen + Counter(fate for _, fate in world.fates)
    return played, seen


def require_nothing_left(world):
    world.faults = Faults()
    for _ in range(3 * LEASE_TICKS + 3):  # until none is frozen
        world.tick()
    assert not (world.hosting.groups or world.dispatcher.waiting or world.buffer.running)
    assert not any(worker.leases or worker.load for worker in world.known.by_name.values())
    assert not any(worker.groups or worker.guests for worker in world.workers.values())
    assert not (world.store._held or world.store._held_bytes or world.dispatcher.deaths._records)


def excess_lag(played):
    return max(max(world.lags) - world.rules.max_lag for world in played)


def test_under_wait_no_token_is_too_old_and_each_group_is_settled_once():
    played, seen = worlds(40, leaving=0.01, max_attempts=3)
    assert excess_lag(played) == 0 and not seen["overdue"]
    rare = *RARE_CASES, "guest with a new owner", "last attempt", "more episodes than slots"
    assert min(seen[case] for case in rare) >= 5, seen


@pytest.mark.parametrize("stragglers", ["drop", "keep"])
def test_stragglers_whose_answers_have_moved_are_dropped_or_kept(stragglers):
    played, seen = worlds(15, stragglers=stragglers)
    assert (excess_lag(played) > 0, seen["overdue"] > 0) == (stragglers == "keep", stragglers == "drop")
    assert min(seen[case] for case in RARE_CASES) >= 5, seen


def test_generators_that_leave_waste_few_tokens_because_they_save_them(monkeypatch):
    def wasted_share():
        played, seen = worlds(8, Faults(), leaving=0.1)
        kept = sum(len(tokens) for world in played for group in world.answers.values() for tokens in group)
        assert seen["lost guest"] > 10
        return 1 - kept / seen["sampled token"]

    assert wasted_share() < 0.05  # a request that is repeated during a move costs a token or two
    monkeypatch.setattr(MovingGenerator, "new_tokens", lambda _: None)
    assert wasted_share() > 0.2


def test_an_answer_doubles_its_length_between_the_moves_that_even_out_generators(monkeypatch):
    moves, choose = Counter(), balancing._choose

    def count(*arguments):
        if chosen := choose(*arguments):
            group, answer, tokens = chosen
            moves[arguments[3], group.name, answer] += 1
            assert moves[arguments[3], group.name, answer] <= 1 + math.log2(max(tokens, 1))
        return chosen

    monkeypatch.setattr(balancing, "_choose", count)
    worlds(20, Faults())
    assert len(moves) > 10


def test_a_task_that_kills_owners_and_hosts_is_dropped_before_a_supervisor_would_give_up():
    played, seen = worlds(20, Faults(rows_that_kill=(2,)), max_attempts=3)
    for world in played:
        assert [position for position, fate in world.fates if fate == "killed_workers"] == [2]
        assert max(world.deaths_without_progress.values()) <= 3
    assert seen["lost guest"] > 10 and seen["continued answer"] > 10


class OneGroup:
    """Two answers, on generators that a test moves by hand."""

    def __init__(self, *generators, max_attempts=3):
        self.workers, lengths = Workers(lambda: 0, 9, 9), Lengths(1, lambda _: None)
        buffer = Buffer(Rules(9, 1, 4, "wait", 1))
        self.dispatcher = Dispatcher(buffer, self.workers, Evaluations({}, 1), 2, max_attempts, lengths)
        self.hosting = self.dispatcher.hosting
        for name in generators:
            self.hear(name)
        self.start()

    @property
    def group(self):
        return self.hosting.groups["g0"]

    def hear(self, name, *lengths, version=0):
        self.workers.join(Worker(name, "generator"))
        lengths = {f"g0/{answer}": tokens for answer, tokens in enumerate(lengths) if tokens}
        self.workers.hear(name, Heartbeat(ready=True, version=version, capacity=2, lengths=lengths))

    def start(self):
        if started := list(self.dispatcher.assignments()):
            self.group.has_saved_tokens = True
        return started

    def kill(self, name):
        """Whether the group is given up."""
        worker = self.workers.by_name[name]
        lost = self.workers.leave(name)
        if self.dispatcher.blame(lost, worker):
            return True
        self.dispatcher.take_back(lost)
        return False


@pytest.mark.parametrize("advances", [1, 20])
def test_deaths_count_against_a_task_only_once_it_has_stopped_advancing(advances):
    run, given_up, deaths = OneGroup("owner"), [], advances + 3
    for death in range(deaths):
        run.hear("owner")
        run.start()
        run.hear("owner", min(death + 1, advances), 10)
        given_up.append(run.kill("owner"))
    assert given_up == [False] * (deaths - 1) + [True]
    assert run.dispatcher.deaths.excused == advances


def test_a_machine_that_dies_with_a_groups_hosts_and_then_its_owner_costs_it_no_attempt():
    run = OneGroup("owner", "a", "b", max_attempts=1)
    for answer, name in enumerate("ab"):
        run.hosting.move(run.group, answer, run.workers.by_name[name])
    run.hear("a", 7, 0)
    run.hear("b", 0, 7)
    assert not any(map(run.kill, ("a", "b", "owner"))) and not run.group.stay_at_home


def test_an_answer_that_kills_its_host_at_once_gets_no_other_host():
    run = OneGroup("owner", "host", "third", "fourth")
    run.hosting.move(run.group, 1, run.workers.by_name["host"])
    run.hear("owner", 7)
    run.dispatcher.lengths.note(9)  # so that the next attempt is spread
    assert not (run.kill("host") or run.kill("owner")) and run.start()
    assert run.group.away == {0} and not run.hosting.may_move(run.group, 1)


def test_a_group_is_not_kept_from_the_last_generator_by_its_own_guest():
    run = OneGroup("owner", "host")
    run.hosting.move(run.group, 1, run.workers.by_name["host"])
    run.kill("owner")
    for tokens in (1, 2, 3, 4, 5, 5, 5):
        run.hear("host", 0, tokens)
        run.hosting.free_idle_slots(run.dispatcher.waiting)
        assert run.group.away == {1} and not run.start()
    run.hosting.free_idle_slots(run.dispatcher.waiting)
    assert [name for name, _ in run.start()] == ["host"] and not run.group.away


@pytest.mark.parametrize(
    ("mixes", "version", "goes_on"), [(True, 1, True), (False, 1, False), (False, 0, True)]
)
def test_under_drain_an_answer_goes_on_only_with_the_weights_that_began_it(mixes, version, goes_on):
    run = OneGroup("owner")
    run.hosting.mixes_versions = mixes
    run.kill("owner")
    run.hear("next", version=version)
    ((_, slot),) = run.dispatcher.assignments()
    assert (run.group.has_saved_tokens, slot.version, slot.attempt) == (goes_on, 0 if goes_on else version, 1)


def test_a_heartbeat_with_tokens_but_no_time_says_nothing_about_the_pace():
    pace = Pace()
    for tokens, answer_s in ((10, 5.0), (20, 1.0), (30, 1.0)):
        pace.hear(tokens, answer_s)
        pace.sample()
    assert pace.token_s(is_idle=True) == pace.token_s(is_idle=False) == 0.5

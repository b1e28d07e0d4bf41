"""Whole simulated runs in which answers are saved, spread, moved and lent, and long tasks start first."""

import re
from collections import Counter

import pytest

from areal_bus import events
from areal_bus.store.rollouts import read_batch
from tests.controller.damaged_runs import damaged_run, simulation
from tests.controller.moving_workers import length_of
from tests.controller.simulation import MOVING, Faults
from tests.controller.test_coordinator import audit

FAULTS = Faults(0.05, 0.1, 2, 0.15, 0.04, 0.02, 0.03)
RARE_CASES = "controller crash", "guest", "lent answer", "HostLost", "continued answer"


def largest_lag(run, first_step=1):
    """Of any token. Each answer must be whole too."""
    lags = []
    for step in range(first_step, run.config.train.steps + 1):
        for group in read_batch(run.folder.rollouts(step)):
            row = int(group.prompt_ids[0])
            assert [len(answer.versions) for answer in group.answers] == [length_of(row, n) for n in range(3)]
            lags += [step - 1 - min(answer.versions) for answer in group.answers]
    return max(lags)


def waits_for_its_first_generator(run):
    return run.query("SELECT position FROM groups WHERE worker = ''")


def until(run, condition):
    while not condition():
        assert not run.coordinator.ended
        run.tick()


@pytest.mark.parametrize("stragglers", ["wait", "drop"])
def test_lag_is_bounded_and_each_group_is_settled_once_while_everything_crashes(stragglers):
    seen = Counter()
    for seed in range(4):
        staleness = f"staleness={{max: {seed % 3}, stragglers: {stragglers}}}"
        with simulation(seed, FAULTS, *MOVING, staleness) as run:
            seen += audit(run.run_to_the_end())[1] + run.seen
            assert largest_lag(run) <= seed % 3 and not run.folder.saved_tokens.exists()
            seen["never started"] += len(waits_for_its_first_generator(run))
    assert all(seen[case] for case in (*RARE_CASES, "never started")), seen


def test_hosts_keep_their_guests_while_the_controller_crashes():
    adopted = 0
    for seed in range(4):
        with simulation(seed, Faults(), *MOVING) as run:
            until(run, lambda: any(one.guests for one in run.workers.values() if one.role == "generator"))
            run.start_controller()
            for _ in range(4):
                run.tick()
            adopted += sum(len(group.away) for group in run.coordinator.dispatcher.hosting.groups.values())
            audit(run.run_to_the_end())
            assert len([lease for lease in run.started if lease[0] == "g"]) == 4 * 5
    assert adopted


@pytest.mark.parametrize("is_stopped", [True, False])
def test_tasks_that_were_admitted_early_and_never_started_are_given_out_after_a_resume(is_stopped):
    with simulation(1, Faults(), *MOVING) as run:
        until(run, lambda: waits_for_its_first_generator(run))
        if is_stopped:
            run.coordinator.stop()
            run.run_to_the_end()
        assert waits_for_its_first_generator(run)
        released = run.coordinator.buffer.released
        audit(run.resume(*MOVING, "staleness.max=0", "train.steps=6"))
        assert largest_lag(run, first_step=released + 1) == 0


@pytest.mark.parametrize("row", [1, 4, 7])
def test_a_task_that_kills_owners_and_hosts_is_dropped_and_no_other(row):
    with simulation(row, Faults(rows_that_kill=(row,)), *MOVING, "recovery.max_attempts=3") as run:
        audit(run.run_to_the_end())
        assert run.query("SELECT row FROM groups WHERE state = 'killed_workers'") == [(row,)]


def test_a_former_owner_does_not_reach_an_answers_host():
    with simulation(0, Faults(), *MOVING) as run:
        hosting = run.coordinator.dispatcher.hosting
        until(run, lambda: any(group.away for group in hosting.groups.values()))
        group = next(group for group in hosting.groups.values() if group.away)
        answer, owner = min(group.away), hosting.owner(group).name
        for lease, receivers in (
            (f"{group.name}.7", []),
            (group.work.lease, [hosting.host(group, answer).name]),
        ):
            run.in_flight.clear()
            turn = events.SampleTurn.model_construct(
                key=f"{lease}/{answer}/x", answer=group.guest(answer).lease
            )
            run.coordinator.handle(owner, turn)
            assert [receiver for _, _, receiver, _ in run.in_flight] == receivers


def test_status_counts_groups_and_not_their_guests_and_tells_of_those_that_wait():
    seen = Counter()
    with simulation(1, Faults(), *MOVING) as run:
        dispatcher = run.coordinator.dispatcher
        while not run.coordinator.ended:
            run.tick()
            words = run.status().waiting_for or ""
            if running := re.search(r"(\d+) running on", words):
                waiting = re.search(r"(\d+) waiting for a generator", words)
                assert int(running[1]) == len(dispatcher.hosting.groups)
                assert (int(waiting[1]) if waiting else 0) == len(dispatcher.waiting)
                seen.update(
                    waiting=bool(waiting), guests=any(g.away for g in dispatcher.hosting.groups.values())
                )
    assert seen["waiting"] and seen["guests"]


@pytest.mark.slow
def test_whichever_file_is_damaged_a_run_whose_answers_move_finishes():
    seen = sum((damaged_run(seed, 2, MOVING)[1] for seed in range(3)), Counter())
    assert seen["guest"] and seen["lent answer"]

"""Bounded lag, no lost or repeated work, and recovery, over whole simulated runs."""

import os
from collections import Counter, defaultdict

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from areal_bus.store.lines import stored_rows
from areal_bus.store.rollouts import read_batch, read_rollouts
from tests.controller.damaged_runs import simulation
from tests.controller.simulation import Faults
from tests.controller.workers import trained_on

SEEDS = st.integers(0, 1 << 32)
FAULTS = st.builds(
    Faults,
    loss=st.sampled_from([0.1, 0, 0.2]),
    repeat=st.sampled_from([0.2, 0]),
    longest_delay=st.sampled_from([2, 0, 4]),
    no_signal=st.sampled_from([0.2, 0]),
    worker_death=st.sampled_from([0.02, 0]),
    worker_freeze=st.sampled_from([0.02, 0]),
    controller_crash=st.sampled_from([0.02, 0]),
)
ALL_FAULTS = Faults(0.1, 0.2, 2, 0.2, 0.03, 0.02, 0.02)


def examples(count):
    """THOROUGH=1 tries a hundred times as many, and new ones each time."""
    if os.environ.get("THOROUGH"):
        return settings(max_examples=100 * count, deadline=None, derandomize=False)
    return settings(max_examples=count, deadline=None, derandomize=True, phases=[Phase.generate])


def audit(run):
    """What holds of every finished run. Returns the largest lag, and how many attempts met each fate."""
    train, folder = run.config.train, run.folder
    steps = range(1, train.steps + 1)
    assert run.coordinator.state == "finished", run.coordinator.error
    assert [row["step"] for row in stored_rows(folder.metrics)] == list(steps)
    attempts = defaultdict(list)
    for position, state in run.query("SELECT position, state FROM groups ORDER BY position, attempt"):
        attempts[position].append(state)
    assert list(attempts) == list(range(len(attempts))), "a task was passed over"
    for *earlier, last in attempts.values():
        assert set(earlier) <= {"expired"} and last not in ("running", "ready", "expired")
    stored = [rollout for path in folder.numbered("rollouts").values() for rollout in read_rollouts(path)]
    assert sorted((rollout.row, rollout.fate) for rollout in stored if rollout.fate != "expired") == [
        (position, states[-1]) for position, states in attempts.items()
    ]
    weights, lags = "", []
    for step in steps:
        batch = read_batch(folder.rollouts(step))
        assert len(batch) == train.batch_size
        weights = trained_on(weights, batch)
        assert run.published[run.ledger.value("SELECT checksum FROM steps WHERE step = ?", step)] == weights
        lags += [step - 1 - version for group in batch for version in group.answers[0].versions]
    assert (folder.final / "weights").read_text() == weights, "a batch was trained on twice, or not at all"
    assert min(lags) >= 0
    evaluations = [(row["step"], row["accuracy"], row["tasks"]) for row in stored_rows(folder.evals)]
    assert evaluations == [(step, 1.0, 2) for step in range(0, train.steps + 1, 2)]
    return max(lags), Counter(state for states in attempts.values() for state in states)


@examples(40)
@given(SEEDS, FAULTS, st.integers(0, 2), st.integers(1, 3), st.integers(1, 2))
def test_under_wait_lag_is_bounded_and_each_group_is_trained_once_or_dropped_with_a_reason(
    seed, faults, max_lag, batch_size, ranks
):
    overrides = f"staleness.max={max_lag}", f"train.batch_size={batch_size}", f"train.ranks={ranks}"
    with simulation(seed, faults, *overrides) as run:
        lag, fates = audit(run.run_to_the_end())
        assert lag <= max_lag and fates.keys() <= {"trained", "expired", "no_signal"}


@examples(15)
@given(SEEDS, FAULTS, st.integers(0, 2))
def test_under_drop_lag_is_bounded_too(seed, faults, max_lag):
    with simulation(seed, faults, f"staleness.max={max_lag}", "staleness.stragglers=drop") as run:
        assert audit(run.run_to_the_end())[0] <= max_lag


def test_the_simulated_faults_do_happen():
    seen = Counter()
    for seed in range(6):
        with simulation(seed, ALL_FAULTS, "staleness={max: 1, stragglers: drop}", "train.steps=8") as run:
            seen += audit(run.run_to_the_end())[1] + run.seen
    deaths = {"controller crash", "dead generator", "dead reward", "dead trainer"}
    assert seen.keys() >= deaths | {"replayed step", "expired", "overdue", "no_signal"}


@examples(15)
@given(SEEDS, st.integers(1, 2))
def test_workers_keep_their_work_while_the_controller_crashes(seed, ranks):
    with simulation(seed, Faults(controller_crash=0.06), f"train.ranks={ranks}") as run:
        audit(run.run_to_the_end())
        assert len([lease for lease in run.started if lease[0] == "g"]) == 4 * 2
        assert not run.seen["replayed step"]


@examples(15)
@given(SEEDS, FAULTS, st.integers(1, 3), st.integers(0, 2))
def test_a_stopped_run_resumes_under_another_bound_and_with_more_steps(seed, faults, stop_after, max_lag):
    with simulation(seed, faults, "staleness.max=2", "eval.every=2") as run:
        run.run_to_the_end(stop_after_step=stop_after)
        released = run.coordinator.buffer.released
        audit(run.resume(f"staleness.max={max_lag}", "train.steps=6"))
        assert all(row["staleness_max"] <= max_lag for row in stored_rows(run.folder.metrics)[released:])


@examples(8)
@given(SEEDS, st.integers(0, 5))
def test_a_task_that_kills_generators_is_dropped_and_no_other_is_blamed(seed, row):
    with simulation(seed, Faults(rows_that_kill=(row,)), "recovery.max_attempts=3") as run:
        audit(run.run_to_the_end())
        assert run.query("SELECT row FROM groups WHERE state = 'killed_workers'") == [(row,)]
        assert run.status().given_up == 1


@examples(5)
@given(SEEDS, st.integers(1, 4))
def test_a_step_that_keeps_killing_the_trainer_fails_the_run_and_is_named(seed, step):
    with simulation(seed, Faults(steps_that_kill=(step,)), "recovery.max_attempts=3") as run:
        status = run.run_to_the_end().status()
        assert (status.state, status.version) == ("failed", step - 1)
        assert f"crashed 3 times on step {step}" in status.error
        assert f"train.skip_steps=[{step}]" in status.error


def test_a_run_with_nothing_to_train_on_fails_with_the_reason():
    with simulation(0, Faults(no_signal=1), "buffer.max_consecutive_drops=9") as run:
        status = run.run_to_the_end().status()
        assert (
            status.state == "failed"
            and "9 groups in a row could not be trained on (9 no_signal)" in status.error
        )

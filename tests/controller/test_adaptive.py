"""Adaptive sampling through the real coordinator and ledger, while workers and the controller die."""

import random
from collections import Counter, defaultdict
from itertools import pairwise
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from areal_bus import events
from areal_bus.config.load import default_config
from areal_bus.controller.branching import branch
from areal_bus.controller.coordinator import Coordinator
from areal_bus.controller.outcomes import recall
from areal_bus.controller.reordering import continue_order, given_tasks
from areal_bus.controller.row_checksum import compute_checksum, matches_checksum
from areal_bus.data.dataset import DataSet
from areal_bus.data.mix import Mix
from areal_bus.inputs import read_inputs
from areal_bus.records import Task
from areal_bus.schedule.adaptive_order import LONGEST_GAP
from areal_bus.store.data_record import DataRecord, source_and_row, write_data_record
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows
from tests.controller.damaged_runs import repair, simulation
from tests.controller.simulation import Faults, Simulation
from tests.support.runs import questions, write_rows

ROWS = 9
FAULTS = Faults(loss=0.03, repeat=0.05, longest_delay=1, worker_death=0.01, controller_crash=0.02)
SETTINGS = (
    *("train={steps: 16, batch_size: 4, checkpoint_every: 4}", "keep={rollouts: 1, checkpoints: {every: 4}}"),
    *("rollout.group_size=2", "staleness.max=1", "data.eval=null", "data.shuffle=true"),
)
ADAPTIVE = *SETTINGS, "data.sampling=adaptive"
SETTLED = "FROM groups WHERE state IN ('trained', 'no_signal')"


class Rows:
    fingerprint = "data"

    def __init__(self, left_out):
        self.left_out = sorted(left_out)
        self.row_numbers = [row for row in range(ROWS) if row not in left_out]

    def __len__(self):
        return len(self.row_numbers)

    def __getitem__(self, index):
        return Task(row=self.row_numbers[index], prompt_json='"?"', columns_json="{}")


@pytest.fixture
def left_out(monkeypatch):
    """The rows that a simulation skips from its next start on. Only every third row gives a signal."""
    left_out, transmit = set(), Simulation.transmit

    def start(inputs, history, storage, *rest):
        config, ledger, memory = inputs.config, storage.ledger, recall(storage.ledger)
        paths = config.data.train_sets if config.data.mix else {}
        sources = {name: DataSet(path, config, source=name) for name, path in paths.items()}
        inputs = SimpleNamespace(**vars(inputs) | {"train_set": Mix(sources) if sources else Rows(left_out)})
        inputs.eval_sets = {}
        if sources and not history.next_position:
            write_data_record(ledger.folder, DataRecord(fingerprint=inputs.train_set.fingerprint))
        order = continue_order(inputs, history, given_tasks(ledger), memory)
        ledger.transact([ledger.remember_files])
        return Coordinator(inputs, history, storage, *rest, order, memory)

    def grade(run, sender, receiver, event):
        if isinstance(event, events.GroupDone):
            has_signal, first = event.group.prompt_ids[0] % 3 == 0, event.group.answers[0]
            answers = [first, first.model_copy(update={"reward": first.reward - int(has_signal)})]
            is_dropped = run.config.algorithm.resolved.refill and not has_signal
            group = event.group.model_copy(update={"answers": answers})
            event = event.model_copy(
                update={"group": group, "discarded": "no_signal" if is_dropped else None}
            )
        transmit(run, sender, receiver, event)

    monkeypatch.setattr("tests.controller.simulation.Coordinator", start)
    monkeypatch.setattr(Simulation, "transmit", grade)
    with capture_logs():
        yield left_out


def lose_the_ledger(run):
    for path in run.folder.ledger_files:
        path.unlink(missing_ok=True)
    repair(run.folder)


def go_on_in_a_branch(run, step):
    parent, run.folder = run.folder, RunFolder(run.folder.path.with_name("new"))
    branch(parent, run.config.model_copy(update={"output": str(run.folder.path)}), step)


def epochs_by_task(run):
    """No task may have had two groups in an epoch."""
    assert run.coordinator.state == "finished"
    epochs = defaultdict(list)
    for key, epoch in run.query(f"SELECT row, epoch {SETTLED} ORDER BY epoch"):
        assert epoch not in epochs[key]
        epochs[key].append(epoch)
    return epochs


@pytest.mark.parametrize("seed", range(6))
def test_only_tasks_with_no_signal_are_skipped_and_a_position_keeps_its_task(seed, left_out):
    settings = *ADAPTIVE, f"seed={seed}", f"algorithm.refill={seed > 3}"
    with simulation(seed, FAULTS, *settings) as run:
        run.run_until_killed(6)
        if seed % 2:
            go_on_in_a_branch(run, 4 * (seed > 1))
        by_task = epochs_by_task(run.resume(*settings))
        for key, epochs in by_task.items():
            still_waits = [by_task[0][-1]] if key % 3 else []  # until the run's last epoch
            gaps = {after - before for before, after in pairwise(epochs + still_waits)}
            assert epochs[0] == 0 and (gaps == {1} if key % 3 == 0 else 1 < max(gaps) <= LONGEST_GAP)
        tasks = run.query("SELECT DISTINCT position, epoch, row FROM groups ORDER BY 1")
        assert [position for position, *_ in tasks] == list(range(len(tasks)))
        assert any(row["skipped_share"] for row in stored_rows(run.folder.metrics))


@pytest.mark.parametrize("way", ["kill", "repair", "branch"])
def test_what_tasks_showed_outlives_the_rollouts_and_is_kept_under_uniform_too(way, left_out):
    with simulation(0, FAULTS, *SETTINGS) as run:
        run.run_until_killed(9)
        if way == "repair":
            lose_the_ledger(run)
        elif way == "branch":
            go_on_in_a_branch(run, 4)
        run.restart(*ADAPTIVE)
        delivered = Counter(run.query("SELECT row FROM groups WHERE state IN ('trained', 'ready')"))
        memory = run.coordinator.task_memory
        assert not run.folder.rollouts(1).exists() and all(memory.length(row) >= 1 for row in range(ROWS))
        streaks = [delivered[row,] if row % 3 else 0 for row in range(ROWS)]
        assert [memory.streak(row) for row in range(ROWS)] == streaks
        epochs = epochs_by_task(run.run_to_the_end())
        assert len(epochs[0]) > 1.5 * len(epochs[1])


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_ledger_with_no_table_of_outcomes_resumes_and_still_shows_damage(is_damaged, left_out):
    with simulation(0, Faults(), *SETTINGS) as run:
        ledger = run.run_to_the_end(stop_after_step=4).ledger
        ledger.db.execute("DELETE FROM outcomes")
        ledger.rebuild_files()
        ledger.db.execute("DROP TABLE outcomes")
        compute_checksum(ledger.db)
        ledger.db.execute("UPDATE groups SET worker = 'other' WHERE ?", (is_damaged,))
        ledger.db.commit()
        run.close()
        assert "outcomes" not in run.folder.history.read_text()
        run.restart(*ADAPTIVE)
        epochs = epochs_by_task(run.run_to_the_end())
        assert len(epochs[0]) > len(epochs[1]) and matches_checksum(run.ledger.db) != is_damaged


def test_a_run_that_goes_back_to_uniform_takes_every_task_from_where_it_was(left_out):
    with simulation(0, FAULTS, *ADAPTIVE) as run:
        run.run_until_killed(7)
        run.restart(*SETTINGS)
        ((position, epoch),) = run.query("SELECT MAX(position), MAX(epoch) FROM groups")
        assert epoch > position // ROWS + 1
        for epochs in epochs_by_task(run.run_to_the_end()).values():
            assert [later for later in epochs if later > epoch][:2] == [epoch + 1, epoch + 2]
        assert "skipped_share" not in stored_rows(run.folder.metrics)[-1]


@pytest.mark.parametrize("seed", range(8))
def test_rows_may_leave_and_join_between_repairs_and_branches(seed, left_out):
    chance = random.Random(seed)
    with simulation(seed, FAULTS, *ADAPTIVE) as run:
        for step in (3, 5):
            run.run_until_killed(step)
            if seed % 4 == 3:
                lose_the_ledger(run)
            left_out.clear()
            left_out.update(chance.sample(range(1, ROWS), 3))
            run.restart(*chance.choice([ADAPTIVE, SETTINGS]))
        run.run_until_killed(8)
        if seed % 4 == 1:
            go_on_in_a_branch(run, chance.choice([0, 4]))
        epochs = epochs_by_task(run.resume(*ADAPTIVE))
        assert epochs.keys() >= set(range(ROWS)) - left_out
        assert all(epochs[row][-1] < epochs[0][-2] for row in left_out if epochs[row])
        if seed % 2 == 0:  # row 0 never leaves, and always gives a signal
            assert epochs[0] == list(range(len(epochs[0])))


def test_each_source_of_a_mix_keeps_its_share_and_its_place(left_out, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", questions(6, answer=1))
    mix = f"data.train={{a: {{path: '{path}', weight: 3}}, b: {{path: '{path}', sampling: uniform}}}}"
    with simulation(1, FAULTS, *ADAPTIVE, mix) as run:
        run.run_until_killed(6)
        go_on_in_a_branch(run, 4)
        for key, epochs in epochs_by_task(run.resume(*ADAPTIVE, mix)).items():
            source, row = source_and_row(key)
            assert (epochs == list(range(len(epochs)))) == (source == "b" or row % 3 == 0)
        assert Counter(key[0] for (key,) in run.query(f"SELECT row {SETTLED}")) == {"a": 48, "b": 16}


def test_a_run_of_one_epoch_is_told_that_nothing_will_be_skipped(tmp_path, tiny_model):
    path = write_rows(tmp_path / "rows.jsonl", questions(8, answer=1))
    settings = (
        f"model={tiny_model}",
        "output=run",
        f"data={{train: '{path}', eval: null, sampling: adaptive}}",
    )
    for steps, is_told in ((2, True), (3, False)):
        config = default_config([*settings, f"train={{steps: {steps}, batch_size: 4}}"])
        assert any("will have no effect" in note for note in read_inputs(config).notes) == is_told

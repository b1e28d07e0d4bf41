"""Mixes through the real coordinator and ledger, while workers and the controller die."""

import random
from collections import Counter

import pytest

from areal_bus import UserError, load_config
from areal_bus.controller.branching import branch
from areal_bus.controller.coordinator import Coordinator
from areal_bus.controller.reordering import given_tasks
from areal_bus.controller.resuming import prepare_resume
from areal_bus.data.dataset import DataSet
from areal_bus.data.mix import Mix
from areal_bus.schedule.mixed_order import MixedOrder
from areal_bus.store.data_record import source_and_row
from areal_bus.store.folder import RunFolder
from areal_bus.store.rollouts import read_rollouts
from tests.controller import simulation
from tests.controller.damaged_runs import repair
from tests.controller.simulation import MOVING, Faults, Simulation
from tests.support.runs import questions, write_rows

SIZES = {"a": 3, "b": 7, "c": 50}
FAULTS = Faults(
    loss=0.05, repeat=0.05, longest_delay=2, no_signal=0.2, worker_death=0.03, controller_crash=0.03
)


@pytest.fixture
def mix(tmp_path, monkeypatch):
    """Makes the settings for some weights, and has simulations take their tasks from that mix."""
    paths = {
        name: write_rows(tmp_path / f"{name}.jsonl", questions(size, answer=1))
        for name, size in SIZES.items()
    }

    def coordinator(inputs, history, storage, *others):
        config = inputs.config
        sources = {name: DataSet(str(paths[name]), config, source=name) for name in config.data.mix}
        inputs.train_set = Mix(sources)
        rows = {name: tasks.row_numbers for name, tasks in sources.items()}
        return Coordinator(
            inputs, history, storage, *others, MixedOrder(config, rows, given_tasks(storage.ledger))
        )

    monkeypatch.setattr(simulation, "Coordinator", coordinator)
    return lambda **weights: [
        f"data.train.{name}={{path: '{paths[name]}', weight: {weight}}}" for name, weight in weights.items()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(9))
def test_no_task_of_any_source_is_repeated_or_skipped(mix, tmp_path, seed):
    chance = random.Random(seed)
    settings = (
        "train.steps=16",
        "train.batch_size=3",
        "keep.checkpoints.every=2",
        *(MOVING if seed >= 6 else ()),
    )
    run = Simulation(tmp_path / "run", seed, FAULTS, [*settings, *mix(a=2, b="{0: 0, 5: 2}", c=1)])
    run.run_until_killed(chance.randint(3, 6))
    if seed % 3 == 1:
        for path in run.folder.ledger_files:
            path.unlink(missing_ok=True)
        repair(run.folder)
    elif seed % 3 == 2:
        parent, run.folder = run.folder, RunFolder(tmp_path / "new")
        branch(parent, run.config.model_copy(update={"output": str(run.folder.path)}), chance.choice([0, 2]))
    run.restart(*settings, *(mix(a=0, b=1, c=5) if seed % 2 else mix(b=3, c=1)))
    run.run_until_killed(9)
    assert run.resume(*settings, *mix(a=1, b=1, c=1)).coordinator.state == "finished"

    settled = run.query("SELECT row, epoch FROM groups WHERE state IN ('trained', 'no_signal')")
    assert len(settled) >= 48
    for name, size in SIZES.items():  # the simulation does not shuffle
        places = [epoch * size + source_and_row(key)[1] for key, epoch in settled if key[0] == name]
        assert sorted(places) == list(range(len(places)))
    for step, path in run.folder.numbered("rollouts").items():
        for rollout in read_rollouts(path):
            assert list(rollout.group.prompt_ids) == [rollout.row], step
    run.close()


def test_a_curriculum_follows_the_steps_though_most_groups_are_dropped(mix, tmp_path):
    weights = mix(a="{3: 1, 4: 0}", c="{3: 0, 4: 1}")
    run = Simulation(
        tmp_path / "run", 0, Faults(no_signal=0.6), ["train.steps=6", "staleness.max=0", *weights]
    )
    groups = run.run_to_the_end().query("SELECT step, row, state FROM groups")
    assert Counter(state for *_, state in groups)["no_signal"] > 6
    assert {(step, key[0]) for step, key, _ in groups} == set(zip(range(1, 7), "aaaccc", strict=True))
    run.close()


def test_a_group_that_never_came_back_is_stored_with_its_source_and_row(mix, tmp_path):
    settings = ["recovery.max_attempts=2", *mix(c=1)]
    run = Simulation(tmp_path / "run", 0, Faults(rows_that_kill=(1,)), settings).run_to_the_end()
    stored = [found for path in run.folder.numbered("rollouts").values() for found in read_rollouts(path)]
    assert [(found.group.source, found.row) for found in stored if found.fate == "killed_workers"] == [
        ("c", 1)
    ]
    run.close()


def test_a_sources_fixed_settings_cannot_be_changed_by_editing_the_runs_config(mix, tmp_path):
    run = Simulation(tmp_path / "run", 0, Faults(), mix(a=1, b=1)).run_to_the_end(stop_after_step=1)
    run.close()
    edited = load_config(run.config, ["data.train.a.answer_key=other"])
    run.folder.config.write_text(edited.model_dump_json(exclude_defaults=True))
    with pytest.raises(UserError, match=r"a different data\.train\.a\.answer_key"):
        prepare_resume(edited)

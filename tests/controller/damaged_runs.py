"""Simulated runs that are stopped or killed, lose part of a file, and go on as the messages say."""

import random
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

from structlog.testing import capture_logs

from areal_bus.controller.repairing import Repair
from areal_bus.controller.resuming import prepare_resume
from areal_bus.errors import UserError
from areal_bus.records import Group, pack_ids
from areal_bus.store.damage import Damaged
from areal_bus.store.lines import stored_rows
from tests.controller.simulation import Faults, Simulation
from tests.controller.workers import trained_on
from tests.support.damage import WAYS, choose, contents, damage, kind_of, lasting, require_nothing_deleted

SOME_FAULTS = Faults(0.05, 0.1, 2, 0.2, 0.01, 0.01, 0.01)


@contextmanager
def simulation(seed, faults, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        run = Simulation(Path(folder, "run"), seed, faults, overrides)
        try:
            yield run
        finally:
            run.ledger.close()


def repair(folder):
    """Returns what it said."""
    said, before = [], contents(folder.path)
    Repair(folder, said.append).run()
    require_nothing_deleted(before, folder.path)
    return "\n".join(said)


def follow_the_messages(run, damaged):
    """Up to where a controller would start. Returns what it took."""
    before = lasting(contents(run.folder.path))
    try:
        with capture_logs() as logs:
            prepare_resume(run.config)
        return "warned" if any(f"{damaged} " in entry["event"] for entry in logs) else "harmless"
    except (Damaged, UserError) as error:
        message = str(error)
    named = "ledger.sqlite" if damaged.name.startswith("ledger") else str(damaged)
    assert "areal-bus repair" in message and (named in message or str(damaged.parent) + " " in message), (
        message
    )
    assert lasting(contents(run.folder.path)) == before, "a refused resume changed the folder"
    if "move it away" in message:
        damaged.rename(run.folder.path.with_name("moved-away"))
    repair(run.folder)
    assert "is sound" in repair(run.folder)
    prepare_resume(run.config)
    return "repaired"


def audit_accounts(run):
    """Each task was trained on once or dropped, and the final weights are of just those batches, in order."""
    train, folder = run.config.train, run.folder
    assert run.coordinator.state == "finished", run.coordinator.error
    assert [row["step"] for row in stored_rows(folder.metrics)] == list(range(1, train.steps + 1))
    assert all(row["staleness_max"] <= run.config.staleness.max for row in stored_rows(folder.metrics))
    attempts, batches = defaultdict(list), defaultdict(list)
    for position, state, step in run.query("SELECT position, state, step FROM groups ORDER BY 1, attempt"):
        attempts[position].append(state)
        if state == "trained":  # without shuffling, a task's row is its position
            batches[step].append(Group(raw_prompt_ids=pack_ids([position])))
    assert list(attempts) == list(range(len(attempts))), "a task was passed over"
    for *earlier, last in attempts.values():
        assert set(earlier) <= {"expired"} and last not in ("running", "ready", "expired")
    weights = ""
    for step in range(1, train.steps + 1):
        assert len(batches[step]) == train.batch_size
        weights = trained_on(weights, batches[step])
    assert (folder.final / "weights").read_text() == weights, "a batch was trained on twice, or not at all"
    assert all(row["accuracy"] == 1 for row in stored_rows(folder.evals))


def damaged_run(seed, times=1, more_settings=()):
    """Returns a count of each (kind of file, way, outcome), and of the other faults that the run met."""
    chance, outcomes = random.Random(seed), Counter()
    settings = [
        f"train.steps={4 * times + 1}",
        f"train.checkpoint_every={chance.choice([1, 2, 3, 9])}",
        f"keep.checkpoints.last={chance.choice([1, 2])}",
        f"keep.rollouts={chance.choice([1, 'all'])}",
        f"staleness.max={chance.choice([0, 1, 2])}",
        *more_settings,
    ]
    with simulation(seed, SOME_FAULTS, *settings) as run, capture_logs():
        for number in range(times):
            step = 4 * number + chance.randint(1, 4)
            if chance.random() < 0.5:
                run.run_to_the_end(stop_after_step=step).close()
            else:
                run.run_until_killed(step)
            path, way = choose(run.folder.path, chance), chance.choice(WAYS)
            damage(path, way, chance)
            try:
                outcomes[kind_of(run.folder.path, path), way, follow_the_messages(run, path)] += 1
            except Exception as error:
                error.add_note(f"seed {seed}: {way} {path}")
                raise
            run.restart(*settings)
        audit_accounts(run.run_to_the_end())
    return outcomes, run.seen

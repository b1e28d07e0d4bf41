"""What must hold of a finished run, whatever happened to it."""

import sqlite3
from collections import Counter, defaultdict
from contextlib import closing

import torch

from areal_bus import load_config
from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import ALONE
from areal_bus.observe.rollouts import answer_rows
from areal_bus.store.rollouts import read_batch
from areal_bus.weights.tensors import whole
from tests.support.models import plain_model, worst_logprob_gap
from tests.support.teams import on_ranks


def attempts(run):
    """Each admitted task's states, in order."""
    by_position = defaultdict(list)
    with closing(sqlite3.connect(run.folder.ledger)) as ledger:
        for position, state in ledger.execute(
            "SELECT position, state FROM groups ORDER BY position, attempt"
        ):
            by_position[position].append(state)
    return by_position


def undisturbed_weights(ranks, folder):
    config = load_config(folder.config)
    learner = Learner(config, config.model, False, ranks)
    for step in range(1, config.train.steps + 1):
        learner.step([] if step in config.train.skip_steps else read_batch(folder.rollouts(step)), step)
    return [whole(parameter.detach()) for parameter in learner.pretrained.parameters()]


def rank_counts(run):
    with closing(sqlite3.connect(run.folder.ledger)) as ledger:
        return {ranks for (ranks,) in ledger.execute("SELECT ranks FROM incarnations")}


def require_the_weights_of_one_rank(run):
    """Other numbers of ranks add up in other orders. A lost step or optimizer state would differ far more."""

    def flat(parameters):
        return torch.cat([parameter.detach().flatten() for parameter in parameters])

    expected = flat(undisturbed_weights(ALONE, run.folder))
    first, final = (
        flat(plain_model(path).parameters()) for path in (run.folder.weights(0), run.folder.final)
    )
    assert (final - expected).norm() < 1e-3 * (expected - first).norm()


def audit(run):
    """Returns how many groups met each fate."""
    config, fates = load_config(run.folder.config), Counter()
    train = config.train
    assert run.status().state == "finished"
    assert [row["step"] for row in run.metrics()] == list(range(1, train.steps + 1))
    by_position = attempts(run)
    assert list(by_position) == list(range(len(by_position))), "a task was passed over"
    for *earlier, last in by_position.values():
        assert set(earlier) <= {"expired"} and last not in ("running", "ready", "expired"), (earlier, last)
        fates[last] += 1
    trained = [row for row in answer_rows(run.folder) if row["fate"] == "trained"]
    groups = Counter((row["epoch"], row["row"]) for row in trained)
    assert len(groups) == fates["trained"] == train.steps * train.batch_size
    assert max(groups.values()) == config.rollout.group_size
    assert all(0 <= row["step"] - 1 - min(row["versions"]) <= config.staleness.max for row in trained)
    weights = run.folder.numbered("weights")
    for row in trained[:: config.rollout.group_size]:
        tokens = row["prompt_ids"], row["response_ids"], row["logprobs"], row["versions"]
        assert worst_logprob_gap(weights, *tokens) < 1e-3
    if len(rank_counts(run)) > 1:
        require_the_weights_of_one_rank(run)
    else:
        if train.ranks == 1:
            expected = undisturbed_weights(ALONE, run.folder)
        else:
            expected = on_ranks(train.ranks, run.home, undisturbed_weights, run.folder)[0]
        assert all(map(torch.equal, expected, plain_model(run.folder.final).parameters()))
    plain_model.cache_clear()
    return fates

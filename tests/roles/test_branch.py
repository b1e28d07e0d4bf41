"""Kept checkpoints, and new runs that go on from them."""

import random
import re

import torch
from transformers import AutoTokenizer

from areal_bus.learning.ranks import ALONE
from areal_bus.observe.rollouts import answer_rows
from areal_bus.store.folder import RunFolder
from tests.support.audit import undisturbed_weights
from tests.support.damage import contents, damage
from tests.support.models import plain_model
from tests.support.processes import Call
from tests.support.runs import questions


def trained(folder, up_to=float("inf")):
    return sorted({row["row"] for row in answer_rows(folder) if row["step"] and row["step"] <= up_to})


def test_a_branch_goes_on_with_the_optimizer_and_the_untrained_tasks_and_leaves_its_parent_alone(
    run, tmp_path
):
    keep = "keep={weights: 1, checkpoints: {last: 1, every: 3, best: 0}}"
    run.finish(
        "train={steps: 7, checkpoint_every: 1}", keep, "data.shuffle=false", run.eval_set(questions(2))
    )
    parent, new = run.folder, RunFolder(tmp_path / "new")
    assert list(parent.numbered("checkpoints")) == list(parent.numbered("weights")) == [3, 6, 7]
    for step in (3, 6):
        assert AutoTokenizer.from_pretrained(parent.weights(step)) and plain_model(parent.weights(step))

    before = contents(parent.path)
    assert "keeps those of steps 3, 6, 7" in Call("branch", parent.path, new.path, "--step", 4).refuse()
    assert "is within" in Call("branch", parent.path, parent.path / "inner", "--step", 3).refuse()
    assert "exists already" in Call("branch", parent.path, run.home, "--step", 3).refuse()
    assert not new.path.exists()
    assert f"areal-bus train {new.config}" in Call("branch", parent.path, new.path, "--step", 3).succeed()
    run.folder, run.config = new, new.config
    assert (run.status().state, run.status().version) == ("stopped", 3)
    run.finish()
    assert contents(parent.path) == before
    assert [row["step"] for row in run.metrics()] == list(range(1, 8))
    assert sorted(trained(parent, up_to=3) + trained(new)) == list(range(14))

    Call("report", new.path).succeed()
    page = (new.path / "report.html").read_text()
    assert re.search("<h1>new against run</h1>", page) and "run, from step 3" in page

    for step in (1, 2, 3):  # with Adam's state lost, these batches would give other weights
        new.rollouts(step).write_bytes(parent.rollouts(step).read_bytes())
    assert all(map(torch.equal, undisturbed_weights(ALONE, new), plain_model(new.final).parameters()))

    damage(parent.checkpoint(6) / "__0_0.distcp", "flip a bit", random.Random(0))
    refused = Call("branch", parent.path, tmp_path / "other", "--step", 6)
    assert refused.wait() == 1 and f"{parent.checkpoint(6)}/__0_0.distcp is damaged" in refused.err
    assert not list(tmp_path.glob("*other*"))

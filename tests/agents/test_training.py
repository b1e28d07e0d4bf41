"""A whole run on the trees of an agent that is a command."""

import json
import sys
from pathlib import Path

import pytest

from tests.agents.checks import TOLERANCE, assert_logprobs_are_those_of_their_versions, sampled
from tests.agents.script import SCRIPT
from tests.agents.scripted_model import save_scripted_model, scripted_tokenizer
from tests.support.forking import fork_roles
from tests.support.processes import Call
from tests.support.runs import Run, read_rows

AGENT = Path(__file__).with_name("branching_agent.py")
PATHS = 4  # the tool call with its sequel, another system prompt, and two replies to one summary


def test_train_records_an_agents_branches_exactly_and_trains_each_token_once(command, tmp_path):
    run = Run(
        command,
        tmp_path / "a run",
        save_scripted_model(tmp_path / "model", SCRIPT, scripted_tokenizer(SCRIPT)),
    )
    settings = [
        f"rollout.command={json.dumps([sys.executable, str(AGENT)])}",
        f"reward.function={AGENT}:arbitrary",
    ]
    settings += ["dtype=float32", "rollout.max_new_tokens=256", "staleness.max=1", "train.steps=3"]
    (training := command("train", run.config, *settings, prepare=(fork_roles,))).succeed()
    assert training.err.count("an agent's requests set temperature, which is not applied") == 1

    rows, weights = read_rows(Call("rollouts", run.folder.path).succeed()), run.folder.numbered("weights")
    assert [row["fate"] for row in rows] == ["trained"] * 24, rows[0]["error"]
    assert {len(row["sequences"]) for row in rows} == {PATHS}
    paths = [path for row in rows for path in row["sequences"]]
    assert_logprobs_are_those_of_their_versions(paths, weights.get)

    for step in run.metrics():
        tokens = sum(sampled(row["sequences"], "ids").size for row in rows if row["step"] == step["step"])
        assert step["trained_tokens"] == step["response_tokens"] == tokens
        assert (step["logprob_gap_at_lag_0"] or 0) < TOLERANCE / 10
    first = run.metrics()[0]  # all of whose tokens have no lag
    assert first["logprob_gap_at_lag_0"] is not None and first["grad_norm"] > 0
    assert (first["weight_mean"], first["weight_std"]) == pytest.approx((1, 0), abs=TOLERANCE)

"""Top-p in whole runs, and in the episodes that record its nuclei."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from structlog.testing import capture_logs

from areal_bus.config.rollout import NUCLEUS_SIZES
from areal_bus.engines.load import check_temperatures
from areal_bus.errors import UserError
from areal_bus.rollout import notices
from areal_bus.rollout.calls import ChatRequest
from areal_bus.rollout.conversation import Conversation
from areal_bus.rollout.sampler import EngineFailed
from tests.engines.test_vllm_engine import config_for
from tests.roles.test_algorithms import start_generator
from tests.support.chats import ChatModel
from tests.support.endpoints import serving
from tests.support.engines import ON_VLLM
from tests.support.forking import fork_roles
from tests.support.models import plain_model
from tests.support.runs import read_rows, succeed
from tests.test_examples import ROOT, clone, commands  # noqa: F401 - `clone` is a fixture


@pytest.mark.slow
def test_the_command_in_the_manual_trains_with_weights_of_1_at_lag_0(clone, command):  # noqa: F811
    (arguments,) = [
        found for found in commands(ROOT / "docs/algorithms.md", "areal-bus") if "rollout.top_p=0.9" in found
    ]
    # A group with equal rewards is not scored, so the first batch must not depend on which groups end first.
    same_batch = "staleness.max=0", "train.batch_size=6"
    command(*arguments, "dtype=float32", *same_batch, prepare=(fork_roles,)).succeed()
    first, _ = read_rows((clone / "runs/top_p/metrics.jsonl").read_text())
    assert first["logprob_gap_at_lag_0"] < 1e-5 and first["grad_norm"] > 0
    assert first["weight_mean"] == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=ON_VLLM)])
def test_turns_store_the_truncated_logprobs_and_the_trainer_reproduces_them(run, engine):
    rollout = (
        "rollout={top_p: 0.7, temperature: 0.8, workflow: retry, max_turn_tokens: 4, max_new_tokens: 200}"
    )
    # With the penalty, even a group whose rewards are equal is scored.
    settings = "dtype=float32", "staleness.max=0", "algorithm.kl_penalty=0.01"
    controller = run.controller(rollout, f"generator.engine={engine}", *settings)
    succeed([controller, start_generator(run, engine), run.worker("reward"), run.worker("trainer")])
    gaps = [row["logprob_gap_at_lag_0"] for row in run.metrics()]
    assert len(gaps) == 3 and max(gaps) < 1e-5 and run.metrics()[0]["kl"] < 1e-9
    rows, folders = run.rollouts(), run.folder.numbered("weights")
    assert any(-1 in row["versions"] for row in rows)
    for row in rows:
        prompt, ids, sampled = row["prompt_ids"], row["response_ids"], torch.tensor(row["versions"]) >= 0
        logits = plain_model(folders[row["versions"][0]])(torch.tensor([prompt + ids])).logits[0]
        probabilities = (logits[len(prompt) - 1 : -1] / 0.8).softmax(-1)
        ordered = probabilities.sort(descending=True).values
        kept = (ordered * (ordered.cumsum(-1) - ordered < 0.7)).sum(-1)
        gap = ((probabilities[range(len(ids)), ids] / kept).log() - torch.tensor(row["logprobs"])).abs()
        assert gap[sampled].median() < 1e-4  # rounding may move a rare token across this edge


async def test_a_request_gets_the_runs_top_p_and_an_engine_must_count_its_nuclei(tmp_path, monkeypatch):
    monkeypatch.setattr(notices, "_said", defaultdict(dict))
    async with serving(ChatModel(tmp_path), *"abc", top_p=0.8) as served:
        sampler, generate = served.sampler, served.engine.generate
        sampler.sampling = replace(sampler.sampling, top_p=0.8)

        async def counting(prompt, sampling):
            completion = await generate(prompt, sampling)
            return replace(completion, nucleus_sizes=[7] * len(completion.ids))

        async def ask(top_p):
            with capture_logs() as logs:
                await Conversation(sampler).complete(
                    ChatRequest([{"role": "user", "content": "Hi"}], top_p=top_p)
                )
            return [log["event"] for log in logs]

        served.engine.generate = counting
        assert await ask(0.8) == []
        assert "set top_p" in (await ask(1.0))[0]
        assert {sampling.top_p for _, sampling in served.engine.calls} == {0.8}
        answer = sampler.tree.answer(1.0, False, None)
        assert (
            answer.branches and answer.arrays[NUCLEUS_SIZES].tolist() == (7 * (answer.versions >= 0)).tolist()
        )
        served.engine.generate = generate
        with pytest.raises(EngineFailed):
            await ask(0.8)
        assert "this engine gives none" in str(sampler.engine_failure)


def test_speculative_decoding_is_refused_only_with_top_p(tiny_model):
    generator = {"engine": "vllm", "vllm": {"speculative_config": {"method": "ngram"}}}
    check_temperatures(config_for(tiny_model, generator=generator), False)
    with pytest.raises(UserError, match="speculative_config"):
        check_temperatures(config_for(tiny_model, generator=generator, rollout={"top_p": 0.9}), False)

"""A teacher's logprobs for whole trees, against plain transformers on each call alone."""

import asyncio
import random
from types import SimpleNamespace

import numpy as np
import pytest
from areal_bus_roles.teacher import TeacherWorker

from areal_bus.config.load import default_config
from areal_bus.engines.load import load_engine
from areal_bus.engines.protocol import ModelInput, checked_scores
from areal_bus.engines.teacher import engine_config
from areal_bus.errors import EndsTheRun
from areal_bus.models.causal import CausalModel
from areal_bus.records import FLOAT32
from tests.support.models import plain_logprobs, plain_model
from tests.support.trees import answer_of, group_of, random_calls


async def teachers_engine(model, *settings):
    config = default_config(
        [f"teacher.model={model}", "algorithm.preset=distill", "dtype=float32", *settings]
    )
    return await load_engine(engine_config(config), model, on_gpu=False)


def worker_with(engine):
    config = default_config(["teacher.model=org/large", "algorithm.preset=distill"])
    worker = TeacherWorker(SimpleNamespace(config=config))
    worker.engine = engine
    return worker


@pytest.mark.parametrize(("pass_tokens", "packs"), [(4096, True), (20, True), (4096, False)])
async def test_every_path_is_scored_in_its_own_context(tiny_model, pass_tokens, packs):
    engine = await teachers_engine(tiny_model, f"train.micro_batch_tokens={pass_tokens}")
    if not packs:
        engine._model.stop_packing()
    chance = random.Random(0)
    episodes = [random_calls(chance, [3, 4, 5]) for _ in range(12)]
    group = group_of([answer_of(calls, 1.0) for calls in episodes])
    trees = [answer.paths(group.prompt_of(answer)) for answer in group.answers]
    assert any(path.shared == 0 for paths in trees for path in paths)
    worker = worker_with(engine)
    scores = [np.frombuffer(raw, FLOAT32) for raw in await asyncio.gather(*map(worker.score_answer, trees))]
    assert worker.heartbeat().progress == sum(map(len, trees)) > len(trees)
    for calls, paths, logprobs in zip(episodes, trees, scores, strict=True):
        # A token is named by the sequence that it ends.
        found = {
            tuple(path.ids[: path.shared + index + 1].tolist()): logprob
            for path in paths
            for index, logprob in enumerate(logprobs[path.own])
        }
        assert len(logprobs) == paths[-1].own.stop and np.isfinite(logprobs).all()
        for context, ids in (call for call in calls if call.ids):
            expected = plain_logprobs(plain_model(tiny_model), context, ids).tolist()
            scored = [found[(*context, *ids[: index + 1])] for index in range(len(ids))]
            assert scored == pytest.approx(expected, abs=1e-4)


async def test_a_group_is_one_pass_that_reads_its_prompt_once(tiny_model, monkeypatch):
    engine, passes, hidden = await teachers_engine(tiny_model), [], CausalModel.hidden

    def counting(self, ids_T, *others):
        passes.append(len(ids_T))
        return hidden(self, ids_T, *others)

    monkeypatch.setattr(CausalModel, "hidden", counting)
    prompt = ModelInput(list(range(3, 33)))
    await asyncio.gather(*(engine.score(prompt, [first, 5, 6, 7]) for first in range(10, 18)))
    assert passes == [30 + 8 * 3]


async def test_a_call_that_fails_or_is_cancelled_leaves_later_ones_working(tiny_model):
    engine, prompt = await teachers_engine(tiny_model), ModelInput([3, 4])
    with pytest.raises(IndexError):
        await engine.score(prompt, [10_000, 5])
    cancelled, kept = (asyncio.create_task(engine.score(prompt, [5, 6])) for _ in range(2))
    await asyncio.sleep(0)
    cancelled.cancel()
    assert len(await kept) == 2


async def test_a_teacher_may_rule_a_token_out_but_nan_ends_the_run():
    group = group_of([answer_of(random_calls(random.Random(0), [3, 4, 5]), 1.0)])
    paths = group.answers[0].paths(group.prompt_of(group.answers[0]))

    def giving(logprob):
        async def score(_, ids):
            return checked_scores([logprob] * len(ids), 0)

        return worker_with(SimpleNamespace(score=score))

    assert np.frombuffer(await giving(-np.inf).score_answer(paths), FLOAT32).min() == -np.inf
    with pytest.raises(EndsTheRun, match="org/large gives logprobs that are not finite"):
        await giving(np.nan).score_answer(paths)

"""Training on trees, against plain transformers on each call alone."""

import random
from contextlib import nullcontext
from functools import cache
from itertools import chain
from typing import get_args

import pytest
import torch

from areal_bus.config.algorithm import Preset
from areal_bus.learning.learner import Learner
from areal_bus.learning.packing import assign_to_ranks, packed_tokens
from areal_bus.learning.ranks import ALONE
from areal_bus.learning.tokens import Tokens
from areal_bus.learning.values import gae
from areal_bus.records import Answer, Group
from areal_bus.weights.tensors import whole
from tests.models.test_longrope import SWITCH, config_for, longrope_model, token_by_token
from tests.support import formulas, trees
from tests.support.batches import learner_config, samples_of, trainable_copy, with_a_teacher
from tests.support.bf16 import ROUNDING, WINDOWS, bf16_learner, gradient_of, relative_error
from tests.support.formulas import clipped, token_mean, z
from tests.support.gpu_kernels import gpu_kernels_on_the_cpu
from tests.support.models import make_model, plain_logprobs, plain_model
from tests.support.teams import on_ranks
from tests.support.trees import STEP, Call, answer_of, group_of, random_groups

CPU = torch.device("cpu")
REWARDS = [[1.0, 0.0, 0.4], [0.2, 0.9], [0.0, 1.0, 0.3]]
STEADY = {"lr": 3e-3, "eps": 1e-4, "max_grad_norm": 1e9, "minibatches": 2}
FIRST_HEAD = torch.linspace(-0.05, 0.05, 65)
WHOLE, IN_PIECES = 4096, 20


def batch_of(groups):
    return [group_of([answer_of(*episode) for episode in group]) for group in groups]


@cache
def batch_and_episodes(model):
    batch, episodes = trees.batch_and_episodes(random_groups(REWARDS, seed=1), plain_model(model), FIRST_HEAD)
    return with_a_teacher(batch), episodes


def by_formula(formula, model):
    """The loss and the last gradient of two minibatches, so that the second is off the proximal policy."""
    plain, head = trainable_copy(model), FIRST_HEAD.clone().requires_grad_()
    groups = [{"params": plain.parameters()}, {"params": [head], "lr": 1e-4}]
    optimizer, losses = torch.optim.AdamW(groups, lr=3e-3, eps=1e-4, weight_decay=0), []
    for part in (slice(4), slice(4, 8)):
        optimizer.zero_grad()
        losses.append(
            formula([trees.in_training(a, plain, head) for a in batch_and_episodes(model)[1][part]])
        )
        losses[-1].backward()
        optimizer.step()
    return sum(losses).item() / 2, torch.cat(
        [gradient_of(plain), *([] if head.grad is None else [head.grad])]
    )


def by_learner(ranks, model, batch, algorithm, budget, on_gpu=False):
    config = learner_config(model, algorithm=algorithm, micro_batch_tokens=budget, **STEADY)
    learner = Learner(config.model_copy(update={"dtype": "float32"}), model, on_gpu, ranks)
    if (head := learner.policy.value_head) is not None:
        own = head.data if ranks.count == 1 else head.data.to_local()
        own.copy_(FIRST_HEAD.chunk(ranks.count)[ranks.rank])
    metrics = learner.step(batch, STEP)
    return metrics, torch.cat(
        [gradient_of(learner.pretrained), *([] if head is None else [whole(head.grad).cpu()])]
    )


def assert_follows(formula, model, results):
    loss, gradient = by_formula(formula, model)
    for metrics, found in results:
        assert metrics["loss"] == pytest.approx(loss, abs=1e-5, rel=1e-4)
        assert metrics["trained_tokens"] == sum(a.n for a in batch_and_episodes(model)[1])
        assert metrics == pytest.approx(results[0][0], abs=1e-3)
        assert relative_error(found, gradient) < 1e-3


def whole_and_in_pieces(model, algorithm, on_gpu=False):
    batch, _ = batch_and_episodes(model)
    (packed,) = assign_to_ranks(samples_of(batch), IN_PIECES, ranks=1)
    assert 8 < sum(bool(micro_batch[0][0].piece) for micro_batch in packed) < len(packed)
    return [by_learner(ALONE, model, batch, algorithm, budget, on_gpu) for budget in (WHOLE, IN_PIECES)]


@pytest.mark.parametrize("preset", get_args(Preset))
def test_a_preset_goes_by_episode_whether_or_not_its_trees_are_cut(tiny_model, preset):
    assert_follows(getattr(formulas, preset), tiny_model, whole_and_in_pieces(tiny_model, {"preset": preset}))


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["gspo", "ppo"])  # these two put a tree's pieces together again
def test_a_gpu_in_fp32_goes_by_episode_whether_or_not_its_trees_are_cut(tiny_model, preset):
    results = whole_and_in_pieces(tiny_model, {"preset": preset}, on_gpu=True)
    assert_follows(getattr(formulas, preset), tiny_model, results)


def test_an_answers_weight_and_the_penalty_for_kl_cover_all_its_pieces(tiny_model):
    def term(a):
        weight, kl = a.w.prod() ** (1 / a.n), 1 / a.u + a.u.log() - 1
        return weight * clipped(a.u, z(a.reward, a.peers)) - 0.5 * kl

    algorithm = {"average": "token", "weight_per": "answer_mean", "kl_penalty": 0.5}
    results = whole_and_in_pieces(tiny_model, algorithm)
    assert_follows(lambda answers: -token_mean(map(term, answers)), tiny_model, results)


def test_a_users_loss_gets_whole_answers_even_of_trees_that_are_cut(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def loss(terms):\n"
        "    same = (terms.answer[:, None] == terms.answer).float()\n"
        "    return terms.advantage * (same @ terms.logprobs / 50).square()\n"
    )

    def formula(answers):
        return token_mean(a.w * z(a.reward, a.peers) * (a.logprobs.sum() / 50).square() for a in answers)

    algorithm = {"average": "token", "loss": f"{tmp_path}/mine.py:loss"}
    assert_follows(formula, tiny_model, whole_and_in_pieces(tiny_model, algorithm))


def by_presets(ranks, model, batch, presets):
    return [by_learner(ranks, model, batch, {"preset": preset}, IN_PIECES) for preset in presets]


@pytest.mark.slow
def test_pieces_of_one_tree_on_several_ranks_give_the_same_gradient(tiny_model, tmp_path):
    presets, (batch, _) = ["grpo", "gspo", "ppo"], batch_and_episodes(tiny_model)
    by_rank = on_ranks(3, tmp_path, by_presets, tiny_model, batch, presets)
    for preset, results in zip(presets, zip(*by_rank, strict=True), strict=True):
        assert_follows(getattr(formulas, preset), tiny_model, results)


def test_gae_gives_each_leaf_the_reward_and_a_fork_the_mean_of_its_branches():
    # Token 0 is followed by 1 and by 2, and token 3 is on a path of its own.
    found = gae([0.5, 0.25, 0.75, 0.0], [-1, 0, 0, -1], reward=1.0, gamma=0.5, decay=0.5)
    through_each = [0.5 * 0.25 - 0.5 + 0.25 * 0.75, 0.5 * 0.75 - 0.5 + 0.25 * 0.25]
    assert found == [sum(through_each) / 2, 0.75, 0.25, 1.0]


def plain_gradient(plain, groups, logprobs_of=plain_logprobs):
    """Of the default loss with `average: token`, when each behaviour logprob is -3."""
    terms = [
        z(reward, [peer for _, peer in group]) * (logprobs_of(plain, *call) + 3).exp()
        for group in groups
        for calls, reward in group
        for call in calls
        if call.ids
    ]
    (-token_mean(terms)).backward()
    return gradient_of(plain)


FAMILIES = {
    "windows": ("qwen2", {"num_hidden_layers": 4, "use_sliding_window": True, **WINDOWS}),
    "learned positions": ("gpt2", {"num_key_value_heads": None, "head_dim": None}),
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "soft cap": ("gemma2", {"sliding_window": 8}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_model_trains_a_tree_as_its_calls(tmp_path, family):
    kind, shape = FAMILIES[family]
    model = make_model(tmp_path, kind, **shape)
    learner = Learner(learner_config(model, lr=0.0, max_grad_norm=1e9, micro_batch_tokens=70), model, False)
    assert learner.policy.model.packs == (family in ("windows", "learned positions", "soft cap"))
    groups = random_groups(REWARDS, seed=len(family))
    learner.step(batch_of(groups))
    assert (
        relative_error(gradient_of(learner.pretrained), plain_gradient(trainable_copy(model), groups)) < 1e-4
    )


def test_with_longrope_each_token_of_a_tree_is_read_as_it_was_sampled(tmp_path):
    model, groups = longrope_model(tmp_path), random_groups(REWARDS, seed=1)
    assert {len(call.context) > SWITCH for calls, _ in chain(*groups) for call in calls} == {False, True}
    config = config_for(model, max_grad_norm=1e9)
    config = config.model_copy(update={"algorithm": learner_config(model).algorithm})
    learner = Learner(config, model, False)
    learner.step(batch_of(groups))
    expected = plain_gradient(trainable_copy(model), groups, token_by_token)
    assert relative_error(gradient_of(learner.pretrained), expected) < 1e-4


def test_lora_with_recomputed_layers_trains_a_tree_as_its_calls(tiny_model):
    settings = {"lr": 0.0, "max_grad_norm": 1e9, "activation_checkpointing": True, "micro_batch_tokens": 70}
    learner = Learner(learner_config(tiny_model, lora={"rank": 4}, **settings), tiny_model, False)
    groups = random_groups(REWARDS, seed=2)
    learner.step(batch_of(groups))
    plain_gradient(plain := trainable_copy(tiny_model), groups)
    # B starts at zero, so its gradient is that of the whole weight, times A.
    ours, theirs = (model.model.layers[0].self_attn.k_proj for model in (learner.pretrained, plain))
    expected = ours.scaling["default"] * theirs.weight.grad @ ours.lora_A["default"].weight.T
    assert relative_error(ours.lora_B["default"].weight.grad, expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_flash_kernel_trains_a_tree_as_its_calls(tmp_path, on_gpu):
    kind, shape = FAMILIES["windows"]
    model, groups = make_model(tmp_path, kind, **shape), random_groups(REWARDS, seed=3)
    with nullcontext() if on_gpu else gpu_kernels_on_the_cpu():
        learner = bf16_learner(model, on_gpu, compile=on_gpu)
        learner.step(batch_of(groups))
    assert learner.kernels[0].startswith("FlashAttention")
    assert ("compiled layers" in learner.kernels) == on_gpu
    expected = plain_gradient(trainable_copy(model), groups)
    assert relative_error(gradient_of(learner.pretrained), expected) < ROUNDING


def contexts_and_tokens(tokens):
    """What the model reads before each token that it scores, by the pack's own keys."""
    pack, ids = tokens.pack, tokens.pack.ids_T.tolist()
    seen = [
        keys[: len(keys) - queries + index + 1].tolist()
        for queries, keys in zip(pack.query_lengths, pack.visible_S.split(pack.key_lengths), strict=True)
        for index in range(queries)
    ]
    assert pack.positions_T.tolist() == [len(places) - 1 for places in seen]
    scored = zip(tokens.predictors_N.tolist(), tokens.ids_N.tolist(), strict=True)
    return [(*(ids[place] for place in seen[predictor]), token) for predictor, token in scored]


def test_however_it_is_packed_each_sampled_token_is_scored_once_in_its_context():
    for seed in range(150):
        chance, groups = random.Random(seed), random_groups(REWARDS, seed)
        budget, ranks = chance.choice([0, 1, 25, 60, 1000]), chance.randint(1, 4)
        shares = assign_to_ranks(samples_of(batch_of(groups)), budget, ranks)
        packed = [Tokens(micro_batch, CPU) for micro_batch in chain(*shares) if micro_batch]
        calls = [call for group in groups for calls, _ in group for call in calls]
        expected = [(*context, *ids[: index + 1]) for context, ids in calls for index in range(len(ids))]
        assert sorted(chain(*map(contexts_and_tokens, packed))) == sorted(expected)
        assert len(set(map(len, shares))) == 1
        for tokens in packed:
            first = tokens.answers[0]
            longest = max(path.ids.size for path in first.answer.paths(first.prompt_ids))
            assert len(tokens.pack.ids_T) <= max(budget, longest) and (budget or len(tokens.pack.paths) == 1)


def test_a_groups_answers_share_what_their_prompts_and_branches_have_in_common():
    system, helper = [3] * 100, [4] * 50
    answers = [
        answer_of([Call([*system, 10 + n], [20, 21]), Call([*helper, 10 + n], [22, 23])], n) for n in range(4)
    ]
    # Each call has one token of its own prompt, and the first of its reply.
    assert packed_tokens(samples_of([group_of(answers)])) == 100 + 50 + 4 * 2 * 2


@pytest.mark.parametrize(("shared", "own"), [(50, 4000), (4000, 3)], ids=["long branches", "long trunk"])
def test_a_huge_tree_takes_no_more_at_once_than_the_budget_allows(shared, own):
    budget, calls = 8192, [Call([3] * shared, [10 + n] * own) for n in range(200)]
    (packed,) = assign_to_ranks(samples_of([group_of([answer_of(calls, 1.0)])]), budget, ranks=1)
    sizes = [
        (len(t.pack.ids_T), len(t.pack.visible_S), len(t.ids_N)) for t in (Tokens(m, CPU) for m in packed)
    ]
    assert all(tokens + (keys - tokens) / 8 <= 1.01 * budget for tokens, keys, _ in sizes)
    assert sum(scored for _, _, scored in sizes) == 200 * own and len(packed) <= 100


def test_a_sampled_token_with_no_context_is_refused():
    with pytest.raises(ValueError, match="nothing predicts"):
        Tokens([samples_of([Group(answers=[Answer.of([4], [-1.0], [0], 1.0)])])], CPU)

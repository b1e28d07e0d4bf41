"""Training on tokens that top-p sampled, against autograd through a nucleus that is written out plainly."""

import math

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs

from areal_bus.config.rollout import NUCLEUS_SIZES
from areal_bus.engines.protocol import Completion, Sampling
from areal_bus.engines.sampling import Generation, sample
from areal_bus.learning import head
from areal_bus.learning.learner import Learner
from areal_bus.learning.nucleus import find_edges, membership, renormalised
from areal_bus.learning.ranks import ALONE
from areal_bus.models.causal import CausalModel, load_pretrained
from areal_bus.rollout.tree import EpisodeTree
from tests.support.batches import learner_config, trainable_copy
from tests.support.bf16 import gradient_of, relative_error
from tests.support.families import kernels_in
from tests.support.gpu_kernels import gpu_kernels_on_the_cpu
from tests.support.models import plain_model
from tests.support.teams import on_ranks
from tests.support.trees import group_of, random_groups

TEMPERATURE = 0.7
ALGORITHM = {"preset": "grpo", "average": "token", "kl_penalty": 0.5, "entropy_bonus": 0.05}


def plain_nucleus(logits, ids, sizes):
    """Each token's logprob among itself and the likeliest others."""
    found = []
    for row, token, size in zip(logits, ids, sizes, strict=True):
        others = [other for other in row.argsort(descending=True).tolist() if other != token]
        found.append(row[[token, *others[: (size or len(row)) - 1]]].log_softmax(0)[0])
    return torch.stack(found)


def ours(logits, ids, sizes):
    return logits.float().gather(1, ids[:, None])[:, 0] - find_edges(logits, ids, sizes, 1.0)[:, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("top_p", [0.3, 0.9, 0.999])
def test_the_trainer_reproduces_the_engines_logprobs_whatever_ties_at_the_edge(dtype, top_p):
    torch.manual_seed(0)
    logits = (torch.randn(60, 3000) * torch.linspace(0.1, 3, 60)[:, None] + 20).to(dtype)
    generations = [
        Generation((1,), Sampling(1, seed=seed, top_p=top_p, counts_nucleus=True)) for seed in range(60)
    ]
    sample(logits.float(), generations, 0)
    ids, stored, sizes = (
        torch.tensor([getattr(generation.completion, name)[0] for generation in generations])
        for name in ("ids", "logprobs", "nucleus_sizes")
    )
    several = sizes > 1
    torch.testing.assert_close(ours(logits, ids, sizes)[several], stored[several], atol=1e-5, rtol=0)
    assert (stored[~several] == 0).all()
    edges = find_edges(logits, ids, sizes, 1.0)
    assert (edges[:, 1] < 1).any() or dtype == torch.float32
    members = membership(logits, edges).scatter(1, ids[:, None], 1.0).sum(1)
    torch.testing.assert_close(members[several], sizes[several].float())


def test_a_logprob_neither_jumps_nor_is_infinite_as_tokens_enter_and_leave_the_nucleus():
    torch.manual_seed(0)
    first, last = 2 * torch.randn(2, 1, 30)
    logits = first.lerp(last, torch.linspace(0, 1, 500)[:, None])
    ids = first.argmax().expand(500)
    assert (last > last[0, ids[0]]).sum() > 3  # the token leaves
    jumps = ours(logits, ids, torch.full((500,), 3)).diff().abs()
    assert jumps.max() <= 2 * logits.diff(dim=0).abs().max()


@pytest.mark.parametrize("entropies", [False, True])
@pytest.mark.parametrize("kind", ["plain", "fused", pytest.param("compiled", marks=pytest.mark.slow)])
def test_the_head_has_autograds_gradient_for_a_nucleus_of_any_size(tiny_model, kind, entropies):
    torch.manual_seed(0)
    model = CausalModel(load_pretrained(tiny_model, torch.float32))
    weight = model.pretrained.get_output_embeddings().weight
    hidden, ids = torch.randn(27, 64, requires_grad=True), torch.randint(len(weight), (27,))
    sizes = torch.tensor([0, 1, 2, 3, 7, 20, len(weight), len(weight) + 5, 2] * 3)
    logits = hidden.double() @ weight.double().T / TEMPERATURE
    whole = torch.distributions.Categorical(logits=logits)
    expected = [whole.log_prob(ids), whole.entropy()][: 1 + entropies]
    expected.append(plain_nucleus(logits, ids.tolist(), sizes.tolist()))
    direction = torch.randn(len(expected), 27)
    with gpu_kernels_on_the_cpu():
        tried = head.Head(model, TEMPERATURE, 8, entropies)
        tried.expects_top_p = True
        if kind != "plain":
            tried.try_to_fuse(kind == "compiled")
            assert tried.fused
        with torch.compiler.set_stance("fail_on_recompile"):
            *rows, log_masses = tried(hidden, ids, sizes)
            results = [
                (both.detach(), *torch.autograd.grad((both * direction).sum(), [hidden, weight]))
                for both in map(torch.stack, ([*rows, renormalised(rows[0], log_masses, sizes)], expected))
            ]
    for found, wanted in zip(*results, strict=True):
        assert relative_error(found.double(), wanted.double()) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_fused_head_passes_its_start_up_check_with_nuclei_in_bf16(tiny_model, device):
    tried = head.Head(CausalModel(load_pretrained(tiny_model, torch.float32).to(device)), 0.7, 64, True)
    tried.expects_top_p = True
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        tried.try_to_fuse(compiled=device == "cuda")
    assert tried.fused


def test_the_fused_and_the_plain_head_share_a_tie_alike(tiny_model):
    torch.manual_seed(0)
    model = CausalModel(load_pretrained(tiny_model, torch.float32))
    weight = model.pretrained.get_output_embeddings().weight
    weight.data = weight.data[torch.arange(len(weight)) % 4]
    hidden, ids, sizes = torch.randn(20, 64), torch.arange(20), torch.arange(20) + 2
    tried = head.Head(model, 1.0, 8, False)
    tried.expects_top_p = True
    (plain,) = torch.autograd.grad(tried(hidden, ids, sizes)[-1].sum(), weight)
    tried.try_to_fuse(False)
    rows = tried(hidden, ids, sizes)
    assert tried.fused and relative_error(torch.autograd.grad(rows[-1].sum(), weight)[0], plain) < 1e-5
    expected = plain_nucleus(hidden @ weight.T, ids.tolist(), sizes.tolist())
    torch.testing.assert_close(rows[0] - rows[-1], expected)


def logits_of(model, context, ids):
    return model(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1] / TEMPERATURE


@torch.no_grad()
def trees_with_nuclei(model):
    """A batch, and each answer's calls. Most tokens lie outside the nucleus, and one answer has no sizes."""
    chance, answers, episodes = np.random.default_rng(0), [], []
    for number, (calls, reward) in enumerate(random_groups([[1.0, 0.0, 0.4, 0.7]], seed=1)[0]):
        tree, made = EpisodeTree(), []
        for context, ids in calls:
            sizes = chance.choice([1, 2, 5, 30], len(ids)).tolist() if number != 2 else []
            logits = logits_of(plain_model(model), context, ids)
            stored = plain_nucleus(logits, ids, sizes or [0] * len(ids)).tolist() if ids else []
            tree.add(context, Completion(ids, stored, [0] * len(ids), sizes), len(calls[0].context))
            made += [(context, ids, sizes or [0] * len(ids), stored)] * bool(ids)
        answers.append(tree.answer(reward, False, None))
        episodes.append((made, reward))
    assert [NUCLEUS_SIZES in answer.arrays for answer in answers] == [True, True, False, True]
    return [group_of(answers)], episodes


def by_formula(model, episodes):
    """The second step's gradient, when the policy has left both the reference and the behaviour."""
    plain, rewards = trainable_copy(model), torch.tensor([reward for _, reward in episodes])
    optimizer = torch.optim.AdamW(plain.parameters(), lr=3e-3, eps=1e-4, weight_decay=0)
    for _ in range(2):
        optimizer.zero_grad()
        losses = []
        for calls, reward in episodes:
            advantage = (reward - rewards.mean()) / (rewards.std() + 1e-6)
            for context, ids, sizes, stored in calls:
                logits = logits_of(plain, context, ids)
                whole, logprobs = logits.log_softmax(-1), plain_nucleus(logits, ids, sizes)
                reference = logits_of(plain_model(model), context, ids).detach().log_softmax(-1)
                distance = (reference - whole)[range(len(ids)), ids]
                kl, entropy = distance.exp() - distance - 1, -(whole.exp() * whole).sum(-1)
                losses.append(
                    -(logprobs - torch.tensor(stored)).exp() * advantage + 0.5 * kl - 0.05 * entropy
                )
        torch.cat(losses).mean().backward()
        optimizer.step()
    return gradient_of(plain)


def learner_for(model, top_p, ranks=ALONE, **train):
    config = learner_config(model, TEMPERATURE, ALGORITHM, lr=3e-3, eps=1e-4, max_grad_norm=1e9, **train)
    rollout = config.rollout.model_copy(update={"top_p": top_p})
    return Learner(config.model_copy(update={"dtype": "float32", "rollout": rollout}), model, False, ranks)


def by_learner(ranks, model, batch, top_p, budget):
    learner = learner_for(model, top_p, ranks, micro_batch_tokens=budget, logits_chunk_tokens=16)
    first = learner.step(batch, 1)
    learner.step(batch, 2)
    return first, gradient_of(learner.pretrained)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "top_p", "budget"),
    [(1, 0.9, 4096), (1, 1.0, 20), (2, 0.9, 20)],
    ids=["whole trees", "in pieces, resumed without top-p", "in pieces, on two ranks"],
)
def test_steps_on_trees_follow_the_formula(tiny_model, tmp_path, ranks, top_p, budget):
    batch, episodes = trees_with_nuclei(tiny_model)
    arguments = tiny_model, batch, top_p, budget
    results = on_ranks(2, tmp_path, by_learner, *arguments) if ranks > 1 else [by_learner(ALONE, *arguments)]
    expected = by_formula(tiny_model, episodes)
    for first, gradient in results:
        assert first["logprob_gap_at_lag_0"] < 1e-5 and first["kl"] < 1e-9
        assert math.isclose(first["weight_mean"], 1, abs_tol=1e-5)
        assert relative_error(gradient, expected) < 1e-3


def test_a_fused_head_that_is_wrong_only_for_a_nucleus_is_named_and_not_used(tiny_model, monkeypatch):
    right = head._differentiate
    monkeypatch.setattr(head, "_differentiate", lambda *arguments: right(*arguments[:6]))
    with capture_logs() as logs:
        assert "fused head" in learner_for(tiny_model, 1.0).kernels
        assert "fused head" not in learner_for(tiny_model, 0.9).kernels
    assert kernels_in(logs, "warning") == ["fused head"]


def test_reserving_memory_searches_the_largest_nuclei(tiny_model, monkeypatch):
    learner, searched = learner_for(tiny_model, 0.9, micro_batch_tokens=30), set()

    def recording(logits, ids, sizes, scale):
        searched.update(sizes.tolist())
        return find_edges(logits, ids, sizes, scale)

    monkeypatch.setattr(head, "find_edges", recording)
    learner.reserve_memory(10)
    assert searched == {learner.pretrained.config.vocab_size}

"""Training a mixture of experts: its products, its figures, and replaying the generator's routes."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from structlog.testing import capture_logs
from torch.utils._python_dispatch import TorchDispatchMode

from areal_bus.config.experts import ExpertsConfig
from areal_bus.errors import UserError
from areal_bus.learning import layers
from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import ALONE
from areal_bus.models import experts as grouping
from areal_bus.records import Group
from areal_bus.rollout.tree import EpisodeTree
from areal_bus.weights.tensors import whole
from tests.support.batches import learner_config
from tests.support.experts import (
    FAMILIES,
    checkpoint,
    completion_with,
    plain_experts_model,
    plain_routes,
    qwen_routed_by,
)
from tests.support.models import edit_tensors, make_model, plain_logprobs
from tests.support.teams import on_ranks

FIGURES = ("expert_load_max", "expert_unused_share", "rerouted_token_share", "rerouted_layer_share")
PROMPT, LOGPROB = [5, 9, 12, 7], -3.0
EVERY_FAMILY = [
    pytest.param(name, marks=() if name in ("deepseek_v3", "gpt_oss") else pytest.mark.families)
    for name in FAMILIES
]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return checkpoint("qwen3_moe", tmp_path_factory.mktemp("qwen"))


def config_of(model, replays=False, dtype="float32", **settings):
    config = learner_config(model, max_grad_norm=1e9, **settings)
    return config.model_copy(update={"experts": ExpertsConfig(replay_routing=replays), "dtype": dtype})


def group_of(episodes):
    """Each episode is its calls, as pairs of a context and a completion. Rewards alternate."""
    answers = []
    for number, calls in enumerate(episodes):
        tree = EpisodeTree()
        for context, completion in calls:
            tree.add(context, completion, len(PROMPT))
        answers.append(tree.answer(float(number % 2), False, None))
    return Group(raw_prompt_ids=answers[0].raw_prompt_ids, answers=answers)


def sampled_by(plain, count=4):
    replies = [random.Random(seed).choices(range(3, 40), k=6 + 3 * seed) for seed in range(count)]
    return [[(PROMPT, completion_with(ids, plain_routes(plain, PROMPT, ids)))] for ids in replies]


def plain_gradient(plain, episodes, logprobs_of):
    """Of the decoupled loss at its first update, where no clip acts."""
    rewards = torch.arange(len(episodes)) % 2.0
    advantages, terms = (rewards - rewards.mean()) / (rewards.std() + 1e-6), []
    for advantage, calls in zip(advantages, episodes, strict=True):
        terms += [(logprobs_of(*call) - LOGPROB).exp() * advantage for call in calls]
    plain.zero_grad()
    (-torch.cat(terms).mean()).backward()
    return {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}


def steps(ranks, model, batch, cases):
    found = []
    for settings in cases:
        learner = Learner(config_of(model, **settings), model, False, ranks)
        metrics = learner.step(batch)
        trained = learner.policy.trained().items()
        found.append((learner.kernels, metrics, {name: whole(weight.grad) for name, weight in trained}))
    return found


def assert_gradient(found, expected):
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_grouped_experts_give_the_loops_gradient_and_replaying_their_own_routes_changes_nothing(
    tmp_path, name
):
    model = checkpoint(name, tmp_path)
    plain = plain_experts_model(model)
    episodes = sampled_by(plain)
    expected = plain_gradient(
        plain, episodes, lambda context, reply: plain_logprobs(plain, context, reply.ids)
    )
    for kernels, metrics, found in steps(ALONE, model, [group_of(episodes)], [{}, {"replays": True}]):
        assert "grouped experts" in kernels
        assert metrics["rerouted_token_share"] == metrics["rerouted_layer_share"] == 0
        assert_gradient(found, expected)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.grouped, self.routers = set(), set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten._grouped_mm.default:
            self.grouped |= {arguments[0].dtype, arguments[1].dtype}
        if operator is torch.ops.aten.mm.default and arguments[1].shape == (64, 4):
            self.routers.add(arguments[1].dtype)
        return operator(*arguments, **(options or {}))


def products_and_version(ranks, model, batch, target):
    learner = Learner(config_of(model, dtype="bfloat16", weight_decay=0.1), model, False, ranks)
    with Products() as products:
        learner.step(batch)
    learner.publish(target, 1)
    return products.grouped, products.routers


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_in_bf16_experts_multiply_in_bf16_and_an_fp32_router_is_not_rounded(tmp_path, count):
    model, name = (
        checkpoint("deepseek_v3", tmp_path / "model"),
        "model.layers.1.mlp.gate.e_score_correction_bias",
    )
    edit_tensors(model, {name: (bias := 7 + 0.01 * torch.randn(4))})
    arguments = model, [group_of(sampled_by(plain_experts_model(model), 2))], tmp_path / "1"
    if count == 1:
        found = products_and_version(ALONE, *arguments)
    else:
        found, _ = on_ranks(count, tmp_path, products_and_version, *arguments)
    assert found == ({torch.bfloat16}, {torch.float32})
    stored = {
        key: value
        for path in (tmp_path / "1").glob("*.safetensors")
        for key, value in load_file(path).items()
    }
    assert torch.equal(stored[name], bias)


@pytest.mark.families
def test_a_balancing_bias_that_is_a_parameter_is_not_rounded_or_decayed_either(tmp_path):
    shape = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32, "moe_layer_start_index": 0}
    model = make_model(tmp_path / "model", "ernie4_5_moe", **shape)
    name = min(name for name in load_file(model / "model.safetensors") if name.endswith("correction_bias"))
    edit_tensors(model, {name: (bias := 7 + 0.01 * torch.randn(1, 4))})
    products_and_version(ALONE, model, [group_of(sampled_by(plain_experts_model(model), 2))], tmp_path / "1")
    assert torch.equal(load_file(tmp_path / "1" / "model.safetensors")[name], bias)


def test_a_grouped_product_that_is_wrong_is_not_used(qwen):
    right, plain = grouping.grouped_mm_experts_forward, plain_experts_model(qwen)
    episodes = sampled_by(plain, 2)
    with (
        mock.patch.object(grouping, "grouped_mm_experts_forward", lambda *given: 1.1 * right(*given)),
        capture_logs() as logs,
    ):
        [(kernels, metrics, found)] = steps(ALONE, qwen, [group_of(episodes)], [{}])
    assert "grouped experts" not in kernels and metrics["rerouted_token_share"] == 0
    assert [log["kernel"] for log in logs if log["log_level"] == "warning"] == ["grouped experts"]
    expected = plain_gradient(
        plain, episodes, lambda context, reply: plain_logprobs(plain, context, reply.ids)
    )
    assert_gradient(found, expected)


def random_episodes():
    """Trees with random routes. All reply alike at first, so only their routes tell those tokens apart."""
    chance, first, episodes, routes_of = random.Random(0), [20, 21, 22, 23, 24], [], {}

    def call(context, ids, earlier):
        routes = [[chance.sample(range(4), 2) for _ in range(4)] for _ in ids]
        completion = completion_with(ids, routes)
        own = {len(context) + index - 1: routes[index] for index in range(1, len(ids))}
        routes_of[id(completion)] = earlier | own
        return context, completion

    for _ in range(4):
        root = call(PROMPT, first, {})
        known = routes_of[id(root[1])]
        longer = call([*PROMPT, *first, 30, 31], chance.choices(range(3, 40), k=7), known)
        in_the_cut = {place: route for place, route in known.items() if place < len(PROMPT) + 3}
        branch = call([*PROMPT, *first[:3], 33], chance.choices(range(3, 40), k=5), in_the_cut)
        episodes.append([root, longer, branch])
    return episodes, routes_of


@pytest.mark.slow
def test_replay_gives_the_plain_gradient_on_any_ranks_and_micro_batches(qwen, tmp_path):
    plain, (episodes, routes_of) = plain_experts_model(qwen), random_episodes()

    def replayed(context, reply):
        with qwen_routed_by(plain, routes_of[id(reply)]):
            return plain_logprobs(plain, context, reply.ids)

    expected = plain_gradient(plain, episodes, replayed)
    assert expected["model.layers.0.mlp.gate.weight"].abs().max() > 1e-3
    cases = [{"replays": True}, {"replays": True, "micro_batch_tokens": 12, "activation_checkpointing": True}]
    batch = [group_of(episodes)]
    results = [*steps(ALONE, qwen, batch, cases), *on_ranks(3, tmp_path, steps, qwen, batch, cases[1:])[0]]
    for _, metrics, found in results:
        assert_gradient(found, expected)
        assert [metrics[name] for name in FIGURES] == [results[0][1][name] for name in FIGURES]
    assert results[0][1]["rerouted_token_share"] > 0.9


def test_the_figures_are_those_of_plain_passes_however_the_step_is_run(qwen):
    plain, episodes, routes, changed = plain_experts_model(qwen), [], [], []
    for [(_, reply)] in sampled_by(plain):
        routes.append(own := plain_routes(plain, PROMPT, reply.ids))
        sampled = own[:, :, ::-1].copy()  # their order does not count
        sampled[::3, 1] = (sampled[::3, 1] + 1) % 4
        changed += [
            (index % 3 == 0, index % 3 == 0 and token % 4 == 1) for index, token in enumerate(reply.ids)
        ][1:]
        episodes.append([(PROMPT, completion_with(reply.ids, sampled, keeps_routes=False))])
    load = np.array(
        [np.bincount(layer.flatten(), minlength=4) for layer in np.concatenate(routes).swapaxes(0, 1)]
    )
    expected = [(load.max(1) / load.mean(1)).mean(), (load == 0).mean(), *np.mean(changed, 0)]
    assert 0 < expected[3] < expected[2]
    cases = [
        {},
        {"micro_batch_tokens": 12, "activation_checkpointing": True, "algorithm": {"kl_penalty": 0.1}},
    ]
    for _, metrics, _ in steps(ALONE, qwen, [group_of(episodes)], cases):
        assert [metrics[name] for name in FIGURES] == pytest.approx(expected)


def test_experts_that_get_no_token_are_counted_and_a_dense_model_has_no_such_figures(tmp_path, tiny_model):
    model = checkpoint("deepseek_v3", tmp_path)
    name, shunned = "model.layers.1.mlp.gate.e_score_correction_bias", torch.tensor([0.0, 0.0, -9.0, -9.0])
    edit_tensors(model, {name: shunned} | {name.replace("1", layer): shunned.clone() for layer in "23"})
    batch = [group_of(sampled_by(plain_experts_model(model), 2))]
    [(_, metrics, _)] = steps(ALONE, model, batch, [{}])
    assert (metrics["expert_load_max"], metrics["expert_unused_share"]) == (2, 0.5)
    assert not set(FIGURES) & set(steps(ALONE, tiny_model, batch, [{}])[0][1])


@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "lora"])
def test_the_kl_reference_keeps_its_own_routes_under_replay(qwen, lora):
    plain, (episodes, _) = plain_experts_model(qwen), random_episodes()
    learner = Learner(config_of(qwen, True, algorithm={"kl_penalty": 0.1}, lora=lora), qwen, False)
    plan = learner.plan(learner.advantages([group_of([calls[:1] for calls in episodes[:2]])]))
    learner._run_proximal_passes([plan])
    expected = plain_logprobs(plain, PROMPT, episodes[0][0][1].ids).detach()
    torch.testing.assert_close(plan[0].reference_N, expected.repeat(2))
    assert not torch.allclose(learner.forward(plan[0]).logprobs_N, expected.repeat(2), atol=1e-3)


def test_replay_is_refused_for_routers_that_cannot_be_overruled(tmp_path):
    model = make_model(tmp_path, "phimoe", num_local_experts=4, num_experts_per_tok=2)
    with pytest.raises(UserError, match="their choice cannot be replaced"):
        Learner(config_of(model, replays=True), model, False)


@pytest.mark.families
@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe"])
def test_layers_that_record_and_replay_compile_whole_and_only_once(tmp_path, name):
    model, graphs = checkpoint(name, tmp_path), []
    plain = plain_experts_model(model)
    learner = Learner(config_of(model, replays=True, dtype="bfloat16"), model, False)
    [tokens] = learner.plan(learner.advantages([group_of(sampled_by(plain, 2))]))
    blocks = [layer.mlp for layer in learner.policy.layers() if hasattr(layer.mlp, "experts")]
    routers = learner.policy.model.routers

    def results():
        learner.optimizer.zero_grad(set_to_none=False)
        learner.forward(tokens).logprobs_N.sum().backward()
        return routers.choices_TLK(), torch.cat([block.gate.weight.grad for block in blocks])

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    expected = results()
    compiled = torch.compile(layers._selective_checkpoint([]), backend=backend, dynamic=True, fullgraph=True)
    for block in blocks:
        layers._restore_linear_layers(block)
        block.forward = lambda hidden, block=block: compiled(block, hidden)
    torch.testing.assert_close(results(), expected, atol=0.02, rtol=0.02)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_on_a_gpu_experts_are_grouped_in_compiled_layers_and_replay_gives_nearly_the_cpus_gradient(qwen):
    batch = [group_of(random_episodes()[0])]
    [(_, _, expected)] = steps(ALONE, qwen, batch, [{"replays": True}])
    learner = Learner(config_of(qwen, replays=True, dtype="bfloat16"), qwen, True)
    assert {"grouped experts", "compiled layers"} <= set(learner.kernels)
    assert learner.step(batch)["rerouted_token_share"] > 0.9
    found = torch.cat([weight.grad.flatten().cpu() for weight in learner.policy.trained().values()])
    assert (
        torch.cosine_similarity(found, torch.cat([part.flatten() for part in expected.values()]), dim=0)
        > 0.95
    )

"""The trainer's GPU kernels with real numbers on a CPU, and what happens when one is wrong."""

from unittest import mock

import pytest
import torch
from structlog.testing import capture_logs
from torch.nn import attention as torch_attention

from areal_bus.learning import head
from areal_bus.learning.gradients import weight_gradient
from areal_bus.models import flash
from areal_bus.models.causal import CausalModel, load_pretrained
from tests.support.batches import make_batch
from tests.support.bf16 import (
    REWARDS,
    ROUNDING,
    WINDOWS,
    assert_trains_as_plain_transformers,
    bf16_learner,
    gradient_of,
    plain_gradient,
    relative_error,
)
from tests.support.gpu_kernels import compiled_graphs, gpu_kernels_on_the_cpu
from tests.support.models import make_model
from tests.support.teams import on_ranks

pytestmark = pytest.mark.slow
EVERY_KERNEL = ["FlashAttention 2", "compiled layers", "fused head"]


@pytest.fixture
def flash_kernel(monkeypatch):
    with gpu_kernels_on_the_cpu() as stand_in:
        yield stand_in
        monkeypatch.undo()  # or it would later put a stand-in back in the place of `torch.compile`


@pytest.fixture(scope="module")
def windowed_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    return make_model(folder, "qwen2", num_hidden_layers=4, use_sliding_window=True, **WINDOWS)


def learner_and_warnings(model, **settings):
    with capture_logs() as logs:
        learner = bf16_learner(model, **settings)
    return learner, [(line["kernel"], line["event"]) for line in logs if line["log_level"] == "warning"]


def disagrees(kernel):
    return [(kernel, "a fast kernel disagrees with the plain way, and is not used")]


def test_the_flash_kernel_gives_plain_logprobs_and_gradients(flash_kernel, windowed_model):
    learner = bf16_learner(windowed_model, compile=False)
    flash_kernel.calls.clear()
    assert_trains_as_plain_transformers(learner, windowed_model, make_batch(windowed_model, REWARDS))
    assert flash_kernel.calls["backward"] >= 4


def test_layers_are_compiled_once_for_each_window_and_never_for_a_new_pack(flash_kernel, windowed_model):
    before = compiled_graphs()
    # One chunk, because a chunk of a single token has a version of its own.
    learner = bf16_learner(windowed_model, activation_checkpointing=False, logits_chunk_tokens=512)
    assert learner.kernels == EVERY_KERNEL
    # Two windows, with gradients and without; and the head's two steps.
    assert compiled_graphs() - before == 2 * 2 + 2
    with torch.compiler.set_stance("fail_on_recompile"):
        learner.reserve_memory(64)
        for seed in range(3):
            batch = make_batch(windowed_model, REWARDS, seed=seed)
            assert_trains_as_plain_transformers(learner, windowed_model, batch)
        learner.require_sound(1, with_optimizer=True)


def test_compiling_does_not_change_the_gradient_of_lora_with_a_reference(flash_kernel, tiny_model):
    gradients, algorithm = [], {"average": "token", "kl_penalty": 1.0, "entropy_bonus": 0.1}
    lora = {"rank": 4, "targets": ["k_proj", "down_proj"]}  # each one more adds a second of tracing
    for compiles in (False, True):
        learner = bf16_learner(tiny_model, lora=lora, algorithm=algorithm, compile=compiles)
        assert ("compiled layers" in learner.kernels) == compiles
        with torch.no_grad():  # or half of each adapter is zero, and the other half has no gradient
            for weight in learner.policy.trained().values():
                weight.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
        learner.step(make_batch(tiny_model, REWARDS))
        gradients.append(gradient_of(learner.pretrained))
    assert relative_error(*gradients) < ROUNDING


def train_sharded(ranks, model, batch):
    with gpu_kernels_on_the_cpu() as flash_kernel:
        learner = bf16_learner(model, ranks=ranks, temperature=0.7, logits_chunk_tokens=512)
        flash_kernel.calls.clear()
        with torch.compiler.set_stance("fail_on_recompile"):
            learner.step(batch)
            calls = flash_kernel.calls.copy()
            learner.require_sound(1, with_optimizer=True)
        return learner.kernels, compiled_graphs(), calls, gradient_of(learner.pretrained)


def test_two_ranks_train_in_bf16_with_every_kernel_as_plain_transformers_does(tmp_path):
    # Wide enough that loading it on a CPU hands its linear layers to oneDNN.
    shape = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.04}
    model = make_model(tmp_path / "model", dtype=torch.bfloat16, tie_word_embeddings=True, **shape)
    batch = make_batch(model, REWARDS, temperature=0.7)
    for kernels, graphs, calls, gradient in on_ranks(2, tmp_path, train_sharded, model, batch):
        assert (kernels, graphs) == (EVERY_KERNEL, 2 + 2)
        assert calls["forward"] == calls["backward"] > 0  # attention is not recomputed with the rest
        assert gradient.dtype == torch.float32
        assert 1e-3 < relative_error(gradient, plain_gradient(model, batch, 0.7)) < ROUNDING


@pytest.mark.parametrize(
    ("dtype", "compiled", "limit"),
    [(torch.float32, False, 1e-5), (torch.bfloat16, False, 0.02), (torch.bfloat16, True, 0.02)],
)
@pytest.mark.parametrize(("entropies", "keeps_logits"), [(False, True), (True, False)])
def test_the_fused_head_equals_a_plain_softmax(
    flash_kernel, tiny_model, dtype, compiled, limit, entropies, keeps_logits
):
    model = CausalModel(load_pretrained(tiny_model, dtype))
    fused = head.Head(model, temperature=0.6, chunk_tokens=8, entropies=entropies)
    fused.keeps_logits = keeps_logits
    fused.try_to_fuse(compiled)
    assert fused.fused
    weight = model.pretrained.get_output_embeddings().weight
    hidden, ids = torch.randn(27, 64, dtype=dtype, requires_grad=True), torch.randint(len(weight), (27,))
    plain = torch.distributions.Categorical(logits=hidden.double() @ weight.double().T / 0.6)
    expected = torch.stack([plain.log_prob(ids), plain.entropy()][: 1 + entropies])
    direction = torch.randn(expected.shape)
    with torch.compiler.set_stance("fail_on_recompile"):
        results = [
            (rows.detach(), *torch.autograd.grad((rows * direction).sum(), [hidden, weight]))
            for rows in (fused(hidden, ids), expected)
        ]
    for found, wanted in zip(*results, strict=True):
        assert relative_error(found.double(), wanted.double()) < limit


@pytest.mark.parametrize("fault", ["misaligned", "no window", "wrong backward"])
def test_a_wrong_flash_kernel_is_named_and_not_used(flash_kernel, windowed_model, fault):
    flash_kernel.fault = fault
    with torch.compiler.set_stance("force_eager"):
        learner, warnings = learner_and_warnings(windowed_model)
        assert (learner.kernels, warnings) == (["fused head"], disagrees("FlashAttention 2"))
        flash_kernel.calls.clear()
        assert_trains_as_plain_transformers(learner, windowed_model, make_batch(windowed_model, REWARDS))
    assert not flash_kernel.calls


@pytest.mark.parametrize("fault", [None, "misaligned"])
def test_flash_attention_3_is_taken_only_if_it_is_right(flash_kernel, tiny_model, monkeypatch, fault):
    def register():
        flash_kernel.fault = fault
        return mock.Mock(remove=lambda: setattr(flash_kernel, "fault", None))

    monkeypatch.setattr(flash, "has_flash_attention_3", lambda _: True)
    monkeypatch.setitem(torch_attention._registry._FLASH_ATTENTION_IMPLS, "FA3", register)
    monkeypatch.setattr(torch_attention._registry, "_FLASH_ATTENTION_ACTIVE", None)
    learner, warnings = learner_and_warnings(tiny_model, compile=False)
    assert learner.kernels[0] == ("FlashAttention 2" if fault else "FlashAttention 3")
    assert warnings == (disagrees("FlashAttention 3") if fault else [])
    assert torch_attention.current_flash_attention_impl() == (None if fault else "FA3")
    assert_trains_as_plain_transformers(learner, tiny_model, make_batch(tiny_model, REWARDS))


def with_a_wrong_gradient(run, *arguments, **options):
    output = run(*arguments, **options)
    return 2 * output - output.detach()


def failing(*_, **__):
    raise RuntimeError("no working C compiler")


@pytest.mark.parametrize(("fault", "words"), [(with_a_wrong_gradient, "disagrees"), (failing, "fails here")])
def test_a_wrong_or_failing_compiled_layer_is_named_and_not_used(
    flash_kernel, tiny_model, monkeypatch, fault, words
):
    def compile_badly(function, fullgraph=False, **_):
        def run(layer, *arguments, **options):
            if layer.self_attn.layer_idx == 0:  # so that checking only the first is not enough
                return type(layer).forward(layer, *arguments, **options)
            return fault(type(layer).forward, layer, *arguments, **options)

        return run if fullgraph else function

    monkeypatch.setattr(torch, "compile", compile_badly)
    learner, [(kernel, warning)] = learner_and_warnings(tiny_model)
    assert (kernel, learner.kernels) == ("compiled layers", ["FlashAttention 2", "fused head"])
    assert words in warning
    assert_trains_as_plain_transformers(learner, tiny_model, make_batch(tiny_model, REWARDS))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("_read", lambda logits, ids, _, entropies, read=head._read: read(logits, ids, 1.0, entropies)),
        ("weight_gradient", lambda weight, gradient, inputs, _: weight_gradient(weight, gradient, inputs)),
    ],
    ids=["no temperature", "only one chunk's gradient"],
)
def test_a_wrong_fused_head_is_named_and_not_used(flash_kernel, tiny_model, monkeypatch, name, fault):
    monkeypatch.setattr(head, name, fault)
    learner, warnings = learner_and_warnings(
        tiny_model, temperature=0.7, compile=False, logits_chunk_tokens=8
    )
    assert (learner.kernels, warnings) == (["FlashAttention 2"], disagrees("fused head"))
    assert_trains_as_plain_transformers(learner, tiny_model, make_batch(tiny_model, REWARDS, 0.7), 0.7)

"""The fast paths on a CPU give plain transformers' logprobs and gradient, and a wrong one is not used."""

import json

import pytest
import torch
from structlog.testing import capture_logs

from areal_bus.engines import decoders, fused_llama, kv_cache
from areal_bus.engines.protocol import Sampling
from areal_bus.engines.sampling import Generation, sample
from areal_bus.learning import gradients, lean
from areal_bus.learning.learner import Learner
from areal_bus.models import onednn, precision
from areal_bus.models.causal import CausalModel, load_pretrained
from areal_bus.weights.tensors import load_into
from tests.support.batches import equation_5, learner_config, make_batch, plain_samples, trainable_copy
from tests.support.models import make_model, worst_logprob_gap

FAMILIES = {
    "llama": {"attention_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"num_attention_heads": 4, "num_key_value_heads": 2},
}
DTYPES = ["float32", "bfloat16"]
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def model_with_uneven_norms(folder, kind, seed=0):
    """Norms start as ones, which would hide code that left them out."""
    model = trainable_copy(make_model(folder, kind, seed, **FAMILIES[kind]))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def through_onednn(monkeypatch):
    monkeypatch.setattr(onednn, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(onednn, "is_faster", lambda: True)


def kernels_in(logs, level):
    return [entry["kernel"] for entry in logs if entry["log_level"] == level and "kernel" in entry]


def decoder_for(folder, dtype="float32"):
    model = CausalModel(load_pretrained(folder, getattr(torch, dtype)))
    return model, decoders.choose_decoder(model, 4)


def worst_gap_across_a_swap(model, decoder, folders):
    """Answers join late and leave early, so that rows move and have unequal lengths."""
    prompts = [tuple(range(3, 20))] * 2 + [(7,), tuple(range(10, 45))]
    generations = [
        Generation(prompt, Sampling(14 + 5 * seed, seed=seed)) for seed, prompt in enumerate(prompts)
    ]
    for step in range(40):
        if step < len(generations):
            decoder.add(generations[step])
        if step == 9:
            load_into(model.pretrained, folders[1])
            decoder.forget()
        if decoder.generations:
            with torch.inference_mode():
                sample(decoder.next_logits(), decoder.generations, int(step >= 9))
                for generation in [generation for generation in decoder.generations if generation.finished]:
                    decoder.remove(generation)
    found = [(generation.prompt, generation.completion) for generation in generations]
    assert all(set(completion.versions) == {0, 1} for _, completion in found)
    return max(worst_logprob_gap(folders, prompt, c.ids, c.logprobs, c.versions) for prompt, c in found)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_fused_decoding_gives_each_versions_plain_logprobs(kind, dtype, tmp_path):
    folders = [model_with_uneven_norms(tmp_path / str(seed), kind, seed) for seed in range(2)]
    model, decoder = decoder_for(folders[0], dtype)
    assert isinstance(decoder._hidden.__self__, fused_llama.FusedLlama)
    assert worst_gap_across_a_swap(model, decoder, folders) < (1e-4 if dtype == "float32" else 0.1)


@needs_onednn
def test_fused_decoding_through_onednn_gives_plain_logprobs(tmp_path, through_onednn):
    folders = [model_with_uneven_norms(tmp_path / str(seed), "llama", seed) for seed in range(2)]
    model, decoder = decoder_for(folders[0])
    assert isinstance(decoder._hidden.__self__, fused_llama.FusedLlama)
    assert worst_gap_across_a_swap(model, decoder, folders) < 1e-4


@pytest.mark.parametrize("window", [None, 5])
def test_attention_by_two_products_in_bf16_equals_the_kernels_in_fp32(window):
    torch.manual_seed(0)
    positions, outputs = torch.tensor([19, 3, 11]), {}
    query, key, value = (torch.randn(3, heads, 16).bfloat16() for heads in (4, 2, 2))
    earlier = torch.randn(2, 72, 2, 16).bfloat16()  # which also fills what lies past each row's end
    for dtype in (torch.float32, torch.bfloat16):
        cache = kv_cache.KvCache(3)
        cache.reserve(3, 20, 24)
        cache.write(0, torch.arange(72) // 24, torch.arange(72) % 24, *earlier.to(dtype))
        with torch.profiler.profile() as profile:
            inputs = (each.to(dtype) for each in (query, key, value))
            outputs[dtype] = kv_cache.Decode(cache, positions, 20).attend(*inputs, 0.4, window).float()
        assert any("dot_product" in each.name for each in profile.events()) == (dtype == torch.float32)
    torch.testing.assert_close(*outputs.values(), atol=0.03, rtol=0)


def test_wrong_fused_decoding_is_named_and_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(fused_llama._Layer, "add_mlp", lambda *_: None)
    folders = [model_with_uneven_norms(tmp_path / str(seed), "llama", seed) for seed in range(2)]
    with capture_logs() as logs:
        model, decoder = decoder_for(folders[0], "bfloat16")
    assert kernels_in(logs, "warning") == ["fused decoding"]
    assert isinstance(decoder, decoders.BatchDecoder)
    assert worst_gap_across_a_swap(model, decoder, folders) < 0.1


def test_a_wrong_cache_is_named_and_answers_are_then_decoded_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(kv_cache.Decode, "_mask", lambda _, length, __, dtype: torch.zeros(1, length))
    folders = [model_with_uneven_norms(tmp_path / str(seed), "llama", seed) for seed in range(2)]
    with capture_logs() as logs:
        model, decoder = decoder_for(folders[0])
    assert kernels_in(logs, "warning") == ["fused decoding", "batched decoding"]
    assert worst_gap_across_a_swap(model, decoder, folders) < 1e-4


def test_the_start_up_comparisons_keep_off_special_tokens(tmp_path):
    """On those, bf16's rounding alone would make a trained model run one sequence at a time."""
    pretrained, seen = load_pretrained(make_model(tmp_path, vocab_size=4096), torch.bfloat16), []
    pretrained.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.extend(inputs[0].flatten().tolist() * (inputs[0].numel() > 1))
    )
    decoders.choose_decoder(CausalModel(pretrained), 4)
    assert 256 <= min(seen) < max(seen) < 4096 - 256


def gradient_errors(folder, dtype="float32"):
    """Each weight's, relative to the size of its plain gradient. There are several micro-batches."""
    batch = make_batch(folder, [[1.0, 0.0, 0.0, 1.0], [0.2, 0.9, 0.4]], lag_noise=0.05)
    config = learner_config(folder, max_grad_norm=1e9, micro_batch_tokens=50, logits_chunk_tokens=16)
    learner = Learner(config.model_copy(update={"dtype": dtype}), folder, on_gpu=False)
    reference = trainable_copy(folder)
    equation_5(reference, reference, plain_samples(batch)).backward()
    learner.step(batch)
    pairs = list(zip(learner.pretrained.parameters(), reference.parameters(), strict=True))
    assert all(ours.dtype == torch.float32 for ours, _ in pairs)
    return learner, [((ours.grad - plain.grad).norm() / plain.grad.norm()).item() for ours, plain in pairs]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_lean_layers_and_the_fused_head_give_the_plain_gradient(kind, dtype, tmp_path):
    learner, errors = gradient_errors(model_with_uneven_norms(tmp_path, kind), dtype)
    assert learner.kernels == ["lean layers", "fused head"]
    assert max(errors) < (1e-4 if dtype == "float32" else 0.06)


@needs_onednn
def test_lean_layers_through_onednn_give_the_plain_gradient(tmp_path, through_onednn):
    learner, errors = gradient_errors(model_with_uneven_norms(tmp_path, "llama"))
    assert "lean layers" in learner.kernels and max(errors) < 1e-4


def test_wrong_lean_layers_are_named_and_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(lean, "weight_gradient", lambda weight, *_: torch.ones_like(weight))
    with capture_logs() as logs:
        learner, errors = gradient_errors(model_with_uneven_norms(tmp_path, "llama"))
    assert kernels_in(logs, "warning") == ["lean layers"]
    assert learner.kernels == ["fused head"] and max(errors) < 1e-4


def test_the_start_up_comparisons_reach_the_code_that_adds_to_a_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr(gradients, "_add_in_blocks", lambda total, part: total.sub_(part))
    with capture_logs() as logs:
        _, errors = gradient_errors(model_with_uneven_norms(tmp_path, "llama"), "bfloat16")
    assert kernels_in(logs, "warning") == ["lean layers", "fused head"] and max(errors) < 0.06


@needs_onednn
def test_a_checkpoint_in_fp16_does_not_turn_onednn_off(tmp_path, through_onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    with capture_logs() as logs:
        onednn.take_over_linear_layers(torch.nn.Linear(64, 64).half())
    assert kernels_in(logs, "debug") == ["oneDNN"] and torch.backends.mkldnn.enabled


@needs_onednn
def test_a_wrong_onednn_is_named_and_not_used(tmp_path, through_onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)  # so that it is put back
    monkeypatch.setattr(onednn, "_product", lambda left, right: (left @ right.T).flip(0))
    with capture_logs() as logs:
        _, errors = gradient_errors(model_with_uneven_norms(tmp_path, "llama"))
    assert kernels_in(logs, "warning") == ["oneDNN"] and max(errors) < 1e-4


@pytest.mark.parametrize(
    ("cpuinfo", "is_faster"),
    [
        ("vendor_id : AuthenticAMD\nflags : avx2 avx512f avx512_bf16", True),
        ("vendor_id : AuthenticAMD\nflags : avx2", False),
        ("vendor_id : GenuineIntel\nflags : avx512f avx512_bf16", False),
        ("vendor_id : GenuineIntel\nflags : avx512f avx512_bf16 amx_bf16", True),
    ],
)
def test_auto_takes_bf16_for_a_wide_model_on_cores_that_are_faster_in_it(
    cpuinfo, is_faster, tmp_path, monkeypatch
):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    ask = precision.cores_are_faster_in_bf16
    monkeypatch.setattr(precision, "cores_are_faster_in_bf16", lambda: ask(tmp_path / "cpuinfo"))
    for width in (64, 576):
        (folder := tmp_path / str(width)).mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": width}))
        assert precision.cpu_precision(folder) == ("bfloat16" if is_faster and width > 64 else "float32")

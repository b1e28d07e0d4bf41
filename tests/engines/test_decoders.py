"""Fast decoding on a CPU gives plain transformers' logprobs, and a wrong decoder is not used."""

import pytest
import torch
from structlog.testing import capture_logs

from areal_bus.engines import decoders, fused_llama, kv_cache
from areal_bus.engines.protocol import Sampling
from areal_bus.engines.sampling import Generation, sample
from areal_bus.models.causal import CausalModel, load_pretrained
from areal_bus.weights.tensors import load_into
from tests.support.families import (
    DTYPES,
    FAMILIES,
    kernels_in,
    model_with_uneven_norms,
    needs_onednn,
    use_onednn,
)
from tests.support.models import make_model, worst_logprob_gap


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
@pytest.mark.slow
def test_fused_decoding_gives_each_versions_plain_logprobs(kind, dtype, tmp_path):
    folders = [model_with_uneven_norms(tmp_path / str(seed), kind, seed) for seed in range(2)]
    model, decoder = decoder_for(folders[0], dtype)
    assert isinstance(decoder._hidden.__self__, fused_llama.FusedLlama)
    assert worst_gap_across_a_swap(model, decoder, folders) < (1e-4 if dtype == "float32" else 0.1)


@needs_onednn
def test_fused_decoding_through_onednn_gives_plain_logprobs(tmp_path, monkeypatch):
    use_onednn(monkeypatch)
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
            inputs = (part.to(dtype) for part in (query, key, value))
            outputs[dtype] = kv_cache.Decode(cache, positions, 20).attend(*inputs, 0.4, window).float()
        assert any("dot_product" in event.name for event in profile.events()) == (dtype == torch.float32)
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

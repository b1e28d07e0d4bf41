"""What `check` says of the path that a model will take. It reads none of the model's weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from areal_bus.config.schema import Config
from areal_bus.engines.load import vllm_context
from areal_bus.engines.vllm_families import family_arguments
from areal_bus.engines.vllm_images import VllmImages
from areal_bus.errors import UserError
from areal_bus.models.experts import expert_modules
from areal_bus.models.linear_attention import LinearAttention
from areal_bus.models.loading import load_empty
from areal_bus.models.packable import why_not_packed
from areal_bus.models.precision import cpu_precision
from areal_bus.models.towers import outside_towers, towers, why_no_images
from areal_bus.models.vision_check import processor_or_refusal


def model_lines(config: Config, model: Path, on_gpu: bool, data_has_images: bool = False) -> list[str]:
    """Raises UserError for a model that the trainer would refuse, unless only its weights show that."""
    empty = load_empty(model)
    _require_causal(empty, config.model)
    linear = LinearAttention(empty)
    reason = why_not_packed(empty, linear)
    path = f"runs one sequence at a time, which is slow, because {reason}" if reason else "runs packed"
    lines = [f"architecture: {type(empty).__name__}, which {path}"]
    if not reason:
        lines += [f"attention: {', '.join(_attention_kinds(empty, linear))}"]
    lines += _expert_lines(empty)
    if config.images.train_tower and (absent := why_no_images(empty)):
        raise UserError(f"images.train_tower is set, and the model takes no images: {absent}. Remove it.")
    on_vllm = vllm_context(config, model, on_gpu) is not None
    if empty.config.get_text_config() is not empty.config:
        refusal = VllmImages(config, model, on_gpu).refusal if on_vllm else _refusal(empty, config, model)
        if refusal and data_has_images:
            raise UserError(f"the data has images, and the model cannot read them: {refusal}.")
        lines += [
            f"images: the model cannot read them: {refusal}" if refusal else _towers_line(empty, config)
        ]
    other = "torch" if config.generator.engine == "auto" else config.generator.engine
    return [*lines, _vllm_line(config, model, on_gpu) if on_vllm else f"engine: {other}"]


def _require_causal(empty: Any, name: str) -> None:
    """BERT and its relatives have one class for both uses."""
    flags = {part.is_causal for part in empty.modules() if hasattr(part, "is_causal")}
    if flags == {False} and getattr(empty.config, "is_decoder", None) is False:
        raise UserError(
            f"model {name}: its tokens see the ones after them, which they must predict. "
            "Use a causal, decoder-only language model."
        )


def _attention_kinds(empty: Any, linear: LinearAttention) -> Iterator[str]:
    text = empty.config.get_text_config()
    window = getattr(text, "sliding_window", None)
    same_in_all = ["sliding_attention" if window else "full_attention"] * text.num_hidden_layers
    layers = list(getattr(text, "layer_types", None) or same_in_all)
    for kind, count in (
        ("full", layers.count("full_attention")),
        (f"a window of {window} tokens", layers.count("sliding_attention")),
        ("linear", linear.count),
    ):
        if count:
            yield f"{kind} in {count} of {len(layers)} layers"
    if getattr(text, "kv_lora_rank", None):
        yield "with latent keys and values"
    if getattr(text, "attn_logit_softcapping", None):
        yield "with a soft cap"
    if any(name.endswith(".sinks") for name, _ in empty.named_parameters()):
        yield "with sinks"


def _expert_lines(empty: Any) -> Iterator[str]:
    modules: dict[str, Any] = expert_modules(empty)
    if names := outside_towers(empty, modules):
        count = max(modules[name].num_experts for name in names)
        yield f"experts: {count} in each of {len(names)} layers, multiplied as a group"


def _refusal(empty: Any, config: Config, model: Path) -> str | None:
    found = processor_or_refusal(empty, model, config.images)
    return found if isinstance(found, str) else None


def _towers_line(empty: Any, config: Config) -> str:
    state = "trained too" if config.images.train_tower else "frozen unless images.train_tower is set"
    parts = ", ".join(name for name in towers(empty) if "audio" not in name)
    return f"images: the model can read them. Its vision tower is {state}: {parts}"


def _vllm_line(config: Config, model: Path, on_gpu: bool) -> str:
    automatic = "bfloat16" if on_gpu else cpu_precision(model)
    own = family_arguments(config, model, on_gpu, automatic if config.dtype == "auto" else config.dtype)
    unlisted = {*config.generator.vllm, "language_model_only"}  # the line on images covers that
    added = ", ".join(f"{name}={value}" for name, value in own.items() if name not in unlisted)
    return f"engine: vllm, with {added} for this model" if added else "engine: vllm"

"""The arguments that vLLM needs for some kinds of model, so that no user has to find them out."""

from pathlib import Path
from typing import Any

import structlog
import transformers

from areal_bus.config.schema import Config
from areal_bus.errors import UserError

log = structlog.get_logger()
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}


def family_arguments(config: Config, model: Path, on_gpu: bool, dtype: str) -> dict[str, Any]:
    """Defaults, which `generator.vllm` overrides. `dtype` is the run's precision."""
    whole = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    text = whole.get_text_config()
    layers = set(getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ())
    # Without its towers, vLLM needs no tokenizer. vllm_images.py turns them on if they can be used.
    arguments: dict[str, Any] = {} if text is whole else {"language_model_only": True}
    if layers & _RECURRENT_LAYERS and not (on_gpu or config.generator.vllm.get("enable_chunked_prefill")):
        # vLLM saves a recurrent state between the chunks of a prefill, and on a CPU we do not split one.
        arguments["enable_prefix_caching"] = False
    if hasattr(text, "linear_key_head_dim") and dtype == "float32" and "dtype" not in config.generator.vllm:
        log.warning("vLLM has no float32 kernels for this model's linear attention, so it runs in bfloat16")
        arguments["dtype"] = "bfloat16"
    if getattr(text, "kv_lora_rank", None) and not on_gpu:
        # The CPU's rotary kernel takes heads to be adjacent, and latent attention gives it a slice of each.
        arguments["compilation_config"] = {"custom_ops": ["-rotary_embedding"]}
    return arguments | _past_mistrals_files(model, text is not whole)


def _past_mistrals_files(model: Path, has_towers: bool) -> dict[str, Any]:
    """Mistral's releases hold the model twice. vLLM prefers their own format, which no version has."""
    if not (own := next(model.glob("consolidated*.safetensors"), None)):
        return {}
    if (model / "model.safetensors.index.json").exists():
        return dict.fromkeys(("config_format", "load_format", "tokenizer_mode"), "hf")
    if has_towers:  # with no index, vLLM reads every file. Only its text models know both sets of names.
        raise UserError(
            f"model {model}: vLLM would load {own.name} in place of the weights that are trained. "
            "Use a copy of the folder without that file, or set generator.engine=torch."
        )
    return {}

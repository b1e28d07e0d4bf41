"""Roughly how much memory and disk a run needs."""

from collections.abc import Iterator

from areal_bus.launch.preflight import Inputs
from areal_bus.models.source import context_tokens, parameter_count, text_config
from areal_bus.records import BYTES_PER_TOKEN

_PROCESS_BYTES = 0.5e9  # Python, torch and transformers


def estimates(inputs: Inputs, on_gpu: bool) -> Iterator[str]:
    config, shape, parameters = inputs.config, text_config(inputs.model), parameter_count(inputs.model)
    train, answers = config.train, config.train.batch_size * config.rollout.group_size
    width = 2 if config.dtype == "bfloat16" or (config.dtype == "auto" and on_gpu) else 4
    hidden = shape.get("hidden_size") or shape.get("n_embd") or 0
    layers = shape.get("num_hidden_layers") or shape.get("n_layer") or 0
    heads = shape.get("num_attention_heads") or shape.get("n_head") or 1
    key_size = (shape.get("num_key_value_heads") or heads) * (shape.get("head_dim") or hidden // heads)
    context = context_tokens(config, inputs.model)

    layer_bytes = (10 * hidden + 4 * (shape.get("intermediate_size") or 4 * hidden)) * width
    checkpointed = on_gpu if train.activation_checkpointing is None else train.activation_checkpointing
    token_bytes = layers * hidden * 4 + layer_bytes if checkpointed else layers * layer_bytes
    logits_bytes = 3 * 4 * train.logits_chunk_tokens * shape.get("vocab_size", 0)
    # Weights, gradients and Adam's two moments, all in fp32; and the reference's weights.
    per_weight = (4 if config.lora.rank else 16) + (4 if config.algorithm.resolved.kl_penalty else 0)
    trainer = (
        per_weight * parameters / train.ranks
        + max(train.micro_batch_tokens, context) * token_bytes
        + logits_bytes
    )
    cache = config.generator.max_concurrent * context * 2 * layers * key_size * width
    yield f"model: {parameters / 1e6:.1f}M parameters, {context} tokens of context"
    yield f"trainer memory: about {_gigabytes(trainer + _PROCESS_BYTES)} on each of {train.ranks} ranks"
    yield (
        f"generator memory: about {_gigabytes(parameters * width + _PROCESS_BYTES)}, and up to "
        f"{_gigabytes(cache)} of cache with the longest prompts and answers"
    )

    def kept(setting: int | str) -> int:
        return min(setting, train.steps) if isinstance(setting, int) else train.steps

    held_by_evaluation = config.buffer_size // train.batch_size if config.data.eval else 0
    # With final/ and the one being written.
    versions = max(kept(config.keep.weights), held_by_evaluation + 1) + 2
    weights = versions * parameters * width
    rollouts = max(kept(config.keep.rollouts), kept(train.checkpoint_every)) * answers * config.longest_answer
    yield f"disk: about {_gigabytes(weights + 2 * 12 * parameters + rollouts * BYTES_PER_TOKEN)}"


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"

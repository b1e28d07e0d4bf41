"""A model of the trainer's memory, from the model's config alone."""

from pathlib import Path
from typing import NamedTuple, Self

from areal_bus.config.schema import Config
from areal_bus.models.precision import cpu_precision, hidden_size
from areal_bus.models.routes import expert_shape
from areal_bus.models.source import context_tokens, text_config

PROCESS_BYTES = 0.5e9  # Python, torch and transformers
_CHECKPOINT_BYTES = 2e9  # the file that a rank is writing


class Shape(NamedTuple):
    vocabulary: int
    layers: int
    hidden: int
    inner: int
    query_size: int
    key_size: int
    is_tied: bool
    routed: int  # the values of a token's copies, one for each of its experts
    routed_inner: int  # the part of `inner` that lies in those experts
    idle: int  # the parameters of the experts that a token does not go to

    @classmethod
    def of(cls, model: Path) -> Self:
        shape, hidden = text_config(model), hidden_size(model)
        heads = shape.get("num_attention_heads") or shape.get("n_head") or 1
        head_size = shape.get("head_dim") or hidden // heads
        inner, routed, routed_inner, idle = shape.get("intermediate_size") or 4 * hidden, 0, 0, 0
        if experts := expert_shape(model):
            size = shape.get("moe_intermediate_size") or inner
            shared = shape.get("shared_expert_intermediate_size") or size * (
                shape.get("n_shared_experts") or 0
            )
            routed, routed_inner = experts.chosen * hidden, experts.chosen * size
            inner = routed_inner + (inner if shape.get("enable_moe_block") else shared)  # Gemma 4 has both
            idle = len(experts.layers) * (experts.experts - experts.chosen) * 3 * hidden * size
        return cls(
            vocabulary=shape.get("vocab_size", 0),
            layers=shape.get("num_hidden_layers") or shape.get("n_layer") or 0,
            hidden=hidden,
            inner=inner,
            query_size=heads * head_size,
            key_size=(shape.get("num_key_value_heads") or heads) * head_size,
            is_tied=shape.get("tie_word_embeddings", True),
            routed=routed,
            routed_inner=routed_inner,
            idle=idle,
        )


def trainer_bytes(config: Config, model: Path, parameters: int, on_gpu: bool) -> float:
    """The peak memory of one rank's tensors, in the largest micro-batch. `width` is bytes per value."""
    train, shape, width = config.train, Shape.of(model), bytes_per_value(config, model, on_gpu)
    tokens = max(train.micro_batch_tokens, context_tokens(config, model))
    recomputes = config.recomputes_layers(on_gpu)
    # Weights, gradients and Adam's two moments, all in fp32; and the KL penalty's initial model.
    state = (16 + (4 if config.algorithm.resolved.kl_penalty else 0)) * parameters
    if config.lora.rank:  # the frozen weights are the initial model too
        state = width * parameters + 16 * adapter_parameters(config, shape)
    head = shape.vocabulary * shape.hidden
    embeddings = head * (1 if shape.is_tied else 2)
    layer = max(parameters - embeddings, 0) / max(shape.layers, 1)
    head_gradient = 0 if config.lora.rank else head
    if train.ranks > 1:  # FSDP holds the embeddings whole, and two layers at a time
        throughout, in_head = (embeddings + head_gradient) * width, 0
        in_layer, at_end = 2 * layer * width, 0 if config.lora.rank else embeddings * (4 + 2 * width)
        if shape.routed and not config.lora.rank:  # layers so large that their gradients count too
            in_layer += layer * (4 + width / 2)
    elif config.lora.rank:  # nothing is cast, and merging a matrix takes three more of its size in fp32
        throughout, in_head, in_layer, at_end = 0, 0, 0, 12 * shape.hidden * shape.inner
    else:  # the head's weight and gradient in the computing precision, and that gradient in fp32
        throughout, in_head = head_gradient * 4, head * width
        in_layer, at_end = layer * width, head_gradient * 12
    is_compiled = on_gpu and train.compile and width == 2
    is_narrow = train.ranks > 1 or bool(config.lora.rank)  # whether layers pass on the computing precision
    kept, working = _activation_bytes(shape, width, recomputes, is_compiled, is_narrow)
    logits = shape.vocabulary * (tokens if on_gpu and not recomputes else train.logits_chunk_tokens) * width
    if on_gpu and not train.compile:  # the steps on a chunk's logits each make a copy in fp32
        logits += 5 * 4 * shape.vocabulary * train.logits_chunk_tokens
    in_head += logits + 4 * tokens * shape.hidden * width
    in_passes = throughout + tokens * shape.layers * kept + max(in_head, in_layer + tokens * working)
    return state / train.ranks + max(in_passes, at_end)


def adapter_parameters(config: Config, shape: Shape) -> int:
    """With the default targets. Fewer need less."""
    attention = 4 * shape.hidden + 2 * shape.query_size + 2 * shape.key_size
    inner = shape.inner - shape.routed_inner  # routed experts are not adapted
    return (config.lora.rank or 0) * shape.layers * (attention + (3 * (shape.hidden + inner) if inner else 0))


def _activation_bytes(
    shape: Shape, width: int, recomputes: bool, is_compiled: bool, is_narrow: bool
) -> tuple[int, int]:
    """Bytes per token: what each layer keeps for the backward pass, and what one layer adds during it."""
    layer_input = shape.hidden * (width if is_narrow else 4)
    if is_compiled:
        products = (
            2 * shape.inner + shape.hidden + shape.query_size + 2 * shape.key_size + shape.routed
        ) * width
        kept = layer_input + shape.query_size * width + (0 if recomputes else products)
        return kept, ((6 if recomputes else 4) * shape.inner + 4 * shape.hidden + 3 * shape.routed) * width
    everything = (10 * shape.hidden + 4 * shape.inner + 3 * shape.routed) * width
    gradients = 2 * (shape.inner + shape.routed) * width
    return (layer_input, everything + gradients) if recomputes else (everything, gradients)


def host_bytes(config: Config, shape: Shape, parameters: int, width: int, batch_bytes: int) -> float:
    """On a node of GPU ranks. Each reads the whole batch, and the first gathers and splits up a layer."""
    ranks = min(config.train.ranks, config.cluster.gpus_per_node or config.train.ranks)
    largest = max(parameters / max(shape.layers, 1), shape.vocabulary * shape.hidden)
    return ranks * (PROCESS_BYTES + _CHECKPOINT_BYTES + batch_bytes) + 3 * largest * width


def bytes_per_value(config: Config, model: Path, on_gpu: bool) -> int:
    automatic = "bfloat16" if on_gpu else cpu_precision(model)
    return 2 if (automatic if config.dtype == "auto" else config.dtype) == "bfloat16" else 4

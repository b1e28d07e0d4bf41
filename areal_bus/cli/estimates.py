"""Roughly how much memory and disk a run needs."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from areal_bus.cli.data_report import images_of, spread_evenly
from areal_bus.config.schema import Config
from areal_bus.data.dataset import TaskSource
from areal_bus.inputs import Inputs
from areal_bus.models.precision import cpu_precision, hidden_size
from areal_bus.models.routes import expert_shape, routing_bytes
from areal_bus.models.source import context_tokens, parameter_count, text_config

_PROCESS_BYTES = 0.5e9  # Python, torch and transformers
_CHECKPOINT_BYTES = 2e9  # the file that a rank is writing


class _Shape(NamedTuple):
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
    train, shape, width = config.train, _Shape.of(model), _bytes_per_value(config, model, on_gpu)
    tokens = max(train.micro_batch_tokens, context_tokens(config, model))
    recomputes = config.recomputes_layers(on_gpu)
    # Weights, gradients and Adam's two moments, all in fp32; and the KL penalty's initial model.
    state = (16 + (4 if config.algorithm.resolved.kl_penalty else 0)) * parameters
    if config.lora.rank:  # the frozen weights are the initial model too
        state = width * parameters + 16 * _adapter_parameters(config, shape)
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


def _adapter_parameters(config: Config, shape: _Shape) -> int:
    """With the default targets. Fewer need less."""
    attention = 4 * shape.hidden + 2 * shape.query_size + 2 * shape.key_size
    inner = shape.inner - shape.routed_inner  # routed experts are not adapted
    return (config.lora.rank or 0) * shape.layers * (attention + (3 * (shape.hidden + inner) if inner else 0))


def _activation_bytes(
    shape: _Shape, width: int, recomputes: bool, is_compiled: bool, is_narrow: bool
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


def _host_bytes(config: Config, shape: _Shape, parameters: int, width: int, batch_bytes: int) -> float:
    """On a node of GPU ranks. Each reads the whole batch, and the first gathers and splits up a layer."""
    ranks = min(config.train.ranks, config.cluster.gpus_per_node or config.train.ranks)
    largest = max(parameters / max(shape.layers, 1), shape.vocabulary * shape.hidden)
    return ranks * (_PROCESS_BYTES + _CHECKPOINT_BYTES + batch_bytes) + 3 * largest * width


def _bytes_per_value(config: Config, model: Path, on_gpu: bool) -> int:
    automatic = "bfloat16" if on_gpu else cpu_precision(model)
    return 2 if (automatic if config.dtype == "auto" else config.dtype) == "bfloat16" else 4


def estimates(inputs: Inputs, on_gpu: bool) -> Iterator[str]:
    config, shape, parameters = inputs.config, _Shape.of(inputs.model), parameter_count(inputs.model)
    train, answers = config.train, config.train.batch_size * config.answers_per_task
    width, context = _bytes_per_value(config, inputs.model, on_gpu), context_tokens(config, inputs.model)
    trainer = trainer_bytes(config, inputs.model, parameters, on_gpu)
    cache = config.generator.max_concurrent * context * 2 * shape.layers * shape.key_size * width
    token_bytes = config.bytes_per_token + routing_bytes(config, inputs.model)
    active = f", of which a token uses {(parameters - shape.idle) / 1e6:.1f}M" if shape.idle else ""
    yield f"model: {parameters / 1e6:.1f}M parameters{active}, {context} tokens of context"
    yield f"trainer memory: about {_gigabytes(trainer + _PROCESS_BYTES)} on each of {train.ranks} ranks"
    if on_gpu and train.ranks > 1:
        host = _host_bytes(
            config, shape, parameters, width, answers * config.rollout.max_new_tokens * token_bytes
        )
        yield f"trainer host memory: about {_gigabytes(host)} a node, and the model's files in its page cache"
    yield (
        f"generator memory: about {_gigabytes(parameters * width + _PROCESS_BYTES)}, and up to "
        f"{_gigabytes(cache)} of cache with the longest prompts and answers"
    )
    is_single_turn = all(own.rollout.is_single_turn for own in config.configs_in_use.values())
    if not (is_single_turn or on_gpu) and (limit := config.generator.prefix_cache_gb) != 0:
        yield f"generator memory: also up to {limit or 4:g} GB for past turns (generator.prefix_cache_gb)"
    if teacher := inputs.teacher:
        size = parameter_count(teacher.folder)
        each = size * _bytes_per_value(config, teacher.folder, on_gpu) / config.teacher.tensor_parallel
        yield f"teacher memory: about {_gigabytes(each + _PROCESS_BYTES)}, for {size / 1e6:.1f}M parameters"

    def kept(setting: int | str) -> int:
        return min(setting, train.steps) if isinstance(setting, int) else train.steps

    held_by_evaluation = config.buffer_size // train.batch_size if config.data.eval else 0
    keep, written = config.keep.checkpoints, math.ceil(train.steps / train.checkpoint_every)
    multiples = train.steps // math.lcm(keep.every, train.checkpoint_every) if keep.every else 0
    # One more exists while it is written and verified.
    checkpoints = min(keep.last + multiples + (keep.best if config.data.eval else 0) + 1, written)
    # Older checkpoints keep their versions. The last two are final/ and the version that is being written.
    versions = max(kept(config.keep.weights), held_by_evaluation + 1) + checkpoints - 1 + 2
    trained = _adapter_parameters(config, shape) or parameters
    version = 4 * trained if config.lora.publish == "adapter" else parameters * width
    weights = (versions - 1) * version + parameters * width
    kept_steps = max(kept(config.keep.rollouts), kept(train.checkpoint_every))
    rollouts = kept_steps * answers * config.longest_answer
    states = max(checkpoints, 2) * 12 * trained  # a stop adds a checkpoint
    images = _image_bytes(inputs.train_set, kept_steps * train.batch_size + config.buffer_size)
    images += sum(_image_bytes(tasks, len(tasks)) for tasks in inputs.eval_sets.values())
    share = f", with {images / 1e6:,.0f} MB for the rows' images" if images else ""
    yield f"disk: about {_gigabytes(weights + states + rollouts * token_bytes + images)}{share}"


def _image_bytes(tasks: TaskSource, count: int) -> float:
    """Of that many tasks, if no two share an image."""
    if not tasks.rows_with_images:
        return 0
    sample = spread_evenly(tasks, 200)
    size = sum(len(image.data) for task in sample for image in images_of(task, tasks))
    return size / len(sample) * min(count, len(tasks))


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"

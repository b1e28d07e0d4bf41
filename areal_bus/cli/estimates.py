"""Roughly how much memory and disk a run needs."""

import math
from collections.abc import Iterator

from areal_bus.cli.data_report import images_of, spread_evenly
from areal_bus.cli.trainer_memory import (
    PROCESS_BYTES,
    Shape,
    adapter_parameters,
    bytes_per_value,
    host_bytes,
    trainer_bytes,
)
from areal_bus.data.dataset import TaskSource
from areal_bus.inputs import Inputs
from areal_bus.models.routes import routing_bytes
from areal_bus.models.source import context_tokens, parameter_count


def estimates(inputs: Inputs, on_gpu: bool) -> Iterator[str]:
    config, shape, parameters = inputs.config, Shape.of(inputs.model), parameter_count(inputs.model)
    train, answers = config.train, config.train.batch_size * config.answers_per_task
    width, context = bytes_per_value(config, inputs.model, on_gpu), context_tokens(config, inputs.model)
    trainer = trainer_bytes(config, inputs.model, parameters, on_gpu)
    cache = config.generator.max_concurrent * context * 2 * shape.layers * shape.key_size * width
    token_bytes = config.bytes_per_token + routing_bytes(config, inputs.model)
    active = f", of which a token uses {(parameters - shape.idle) / 1e6:.1f}M" if shape.idle else ""
    yield f"model: {parameters / 1e6:.1f}M parameters{active}, {context} tokens of context"
    yield f"trainer memory: about {_gigabytes(trainer + PROCESS_BYTES)} on each of {train.ranks} ranks"
    if on_gpu and train.ranks > 1:
        host = host_bytes(
            config, shape, parameters, width, answers * config.rollout.max_new_tokens * token_bytes
        )
        yield f"trainer host memory: about {_gigabytes(host)} a node, and the model's files in its page cache"
    yield (
        f"generator memory: about {_gigabytes(parameters * width + PROCESS_BYTES)}, and up to "
        f"{_gigabytes(cache)} of cache with the longest prompts and answers"
    )
    is_single_turn = all(own.rollout.is_single_turn for own in config.configs_in_use.values())
    if not (is_single_turn or on_gpu) and (limit := config.generator.prefix_cache_gb) != 0:
        yield f"generator memory: also up to {limit or 4:g} GB for past turns (generator.prefix_cache_gb)"
    if teacher := inputs.teacher:
        size = parameter_count(teacher.folder)
        each = size * bytes_per_value(config, teacher.folder, on_gpu) / config.teacher.tensor_parallel
        yield f"teacher memory: about {_gigabytes(each + PROCESS_BYTES)}, for {size / 1e6:.1f}M parameters"

    def kept(setting: int | str) -> int:
        return min(setting, train.steps) if isinstance(setting, int) else train.steps

    held_by_evaluation = config.buffer_size // train.batch_size if config.data.eval else 0
    keep, written = config.keep.checkpoints, math.ceil(train.steps / train.checkpoint_every)
    multiples = train.steps // math.lcm(keep.every, train.checkpoint_every) if keep.every else 0
    # One more exists while it is written and verified.
    checkpoints = min(keep.last + multiples + (keep.best if config.data.eval else 0) + 1, written)
    # Older checkpoints keep their versions. The last two are final/ and the version that is being written.
    versions = max(kept(config.keep.weights), held_by_evaluation + 1) + checkpoints - 1 + 2
    trained = adapter_parameters(config, shape) or parameters
    version = 4 * trained if config.lora.publish == "adapter" else parameters * width
    weights = (versions - 1) * version + parameters * width
    kept_steps = max(kept(config.keep.rollouts), kept(train.checkpoint_every))
    rollouts = kept_steps * answers * config.longest_answer
    states = max(checkpoints, 2) * 12 * trained  # a stop adds a checkpoint
    images = _image_bytes(inputs.train_set, kept_steps * train.batch_size + config.buffer_size)
    images += sum(_image_bytes(tasks, len(tasks)) for tasks in inputs.eval_sets.values())
    share = f", with {max(images / 1e6, 1):,.0f} MB for the rows' images" if images else ""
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

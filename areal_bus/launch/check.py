"""`areal-bus check`: try the reward, and estimate what a run needs."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from areal_bus import users_code
from areal_bus.background import race
from areal_bus.bus.events import Grade
from areal_bus.config.algorithm import Algorithm
from areal_bus.config.schema import Config
from areal_bus.engines.vllm_options import check_options, installed_options
from areal_bus.errors import UserError
from areal_bus.launch.devices import Placement, choose_engine, cores, describe_placements, place_roles
from areal_bus.launch.preflight import Inputs
from areal_bus.models.source import context_tokens, parameter_count, text_config
from areal_bus.records import BYTES_PER_TOKEN
from areal_bus.rewards.pool import GraderPool
from areal_bus.rewards.reference import BadRow, references
from areal_bus.tasks.code_tests import tests_of
from areal_bus.tasks.columns import structured, value_of

_TRIED_TASKS = 16
_PROCESS_BYTES = 0.5e9  # Python, torch and transformers


def local_plan(config: Config, gpus: Sequence[str]) -> tuple[list[Placement], list[str]]:
    """What `train` would start here, and the lines that say so."""
    placements = place_roles(config, gpus, cores())
    notes = describe_placements(config, placements)
    if config.generator.vllm and choose_engine(config.generator.engine, bool(gpus)) == "vllm":
        check_options(config.generator.vllm, installed_options())
    elif config.generator.vllm:
        notes.append("warning: generator.vllm has no effect on the torch engine")
    if config.generator.int8 and gpus:
        raise UserError("generator.int8 is for CPUs, and this machine has a GPU.")
    if config.rollout.group_size == 1 and config.algorithm.resolved.advantage in ("group", "leave_one_out"):
        notes.append("warning: with rollout.group_size=1 every advantage is 0, so nothing is learned")
    algorithm = config.algorithm.resolved
    tuned = (algorithm.clip, algorithm.clip_high, algorithm.clip_decay) != (Algorithm().clip, None, 1)
    if tuned and (config.train.minibatches, algorithm.correction, algorithm.proximal) == (
        1,
        "decoupled",
        "recompute",
    ):
        notes.append("warning: the ratio is always 1, so no clip acts. Raise train.minibatches to use it.")
    return placements, notes


def try_the_algorithm(config: Config) -> None:
    for name in ("advantage", "loss"):
        if users_code.is_users(spec := getattr(config.algorithm.resolved, name)):
            users_code.load(spec, f"algorithm.{name}")


async def try_reward(inputs: Inputs) -> str:
    """Grade the first tasks' own reference answers, in a real grader. It tries the sandbox too."""
    pool = GraderPool(inputs.config, inputs.needs_sandbox, size=1)

    async def grade_references() -> str:
        rewards = []
        for task in islice(inputs.train_set, _TRIED_TASKS):
            response = _reference_response(json.loads(task.columns_json))
            score = await pool.grade(Grade(key="check", response=response, columns_json=task.columns_json))
            if score.reward is None:
                cause = str(score.error).strip().splitlines()[-1]
                raise UserError(f"reward.function fails on task {task.row + 1} of data.train: {cause}")
            rewards.append(score.reward)
        return (
            f"the first {len(rewards)} tasks' own answers score {sum(rewards) / len(rewards):.2f} on average"
        )

    return await race(pool.run(), grade_references())


def _reference_response(row: dict[str, Any]) -> str:
    with suppress(BadRow):
        if tests_of(row):
            programs = structured(value_of(row, "canonical_solution", "code", "solutions", "solution") or "")
            return str(programs[0] if isinstance(programs, list) and programs else programs)
        return "".join(f"\\boxed{{{each}}}" for each in references(row.get("answer"))[:1])
    return ""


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
    versions = (
        max(kept(config.keep.weights), held_by_evaluation + 1) + 2
    )  # with final/ and the one being written
    weights = versions * parameters * width
    rollouts = max(kept(config.keep.rollouts), kept(train.checkpoint_every)) * answers * config.longest_answer
    yield f"disk: about {_gigabytes(weights + 2 * 12 * parameters + rollouts * BYTES_PER_TOKEN)}"


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"

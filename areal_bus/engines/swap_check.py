"""Trying a weight swap at start-up, on the engine that will generate.

A swap to the weights that the engine already has would pass even if it did nothing, and a changed copy of a
large model is slow to write. So the weights are destroyed in memory, and a swap must bring them back:

    score -> weights := 0 -> the score must change -> weights := NaN -> swap -> the score must be the first

Any tensor that the swap misses makes the last score NaN, however little the tensor matters. Where versions
are adapters, their swap is tried first: see adapter_check.py.
"""

import math
import statistics
from pathlib import Path

import structlog

from areal_bus.engines.protocol import Adaptable, Engine, ModelInput, NotFinite, Overwritable
from areal_bus.errors import UserError
from areal_bus.models.source import text_config

log = structlog.get_logger()
_TOKENS = 64
# The same weights in the same kernels round alike in any precision, so the usual gap is exactly 0.
_SMALLEST_LIMIT = 0.02
_NOISE_FACTOR = 4  # some GPU kernels add in no fixed order, which a router of experts magnifies


async def check_swap(engine: Engine, model: Path, context: int) -> None:
    """`engine` must be running and idle, with the weights in `model` as version 0. It ends with them too."""
    size = text_config(model).get("vocab_size") or _TOKENS
    first, *ids = [size // 8 + index * 7919 % max(size // 2, 1) for index in range(min(_TOKENS, context))]

    async def score() -> list[float]:
        try:
            return await engine.score(ModelInput([first]), ids)
        except NotFinite:
            return [math.nan] * len(ids)

    before = await score()
    if not all(map(math.isfinite, before)):
        raise _failure(engine, "its logprobs are not finite even before the swap")
    noise = _gap(before, await score())
    current = before
    if isinstance(engine, Adaptable) and engine.adapted_layers:
        from areal_bus.engines.adapter_check import AdapterCheck  # it imports torch

        if finding := await AdapterCheck(engine, engine.adapted_layers, [first, *ids], noise).fault():
            raise _failure(engine, finding)
        current = await score()
    if isinstance(engine, Overwritable):
        await engine.overwrite_weights(0.0)
        # A model that finds all tokens equally likely scores the same with no weights.
        if _gap(current, await score()) <= noise and len(set(current)) > 1:
            raise _failure(engine, "its logprobs do not follow its weights, so a swap would change nothing")
        await engine.overwrite_weights(math.nan)
    await engine.swap(model, 0)
    gap = _gap(before, await score())
    if not math.isfinite(gap):
        raise _failure(engine, "the swap did not load every tensor")
    if gap > max(_SMALLEST_LIMIT, _NOISE_FACTOR * noise):
        raise _failure(engine, f"loading the same weights again moved its logprobs by {gap:.2g} on average")
    log.info("a weight swap was checked", logprob_gap=f"{gap:.2g}")


def _gap(first: list[float], second: list[float]) -> float:
    return statistics.fmean(abs(one - other) for one, other in zip(first, second, strict=True))


def _failure(engine: Engine, finding: str) -> UserError:
    return UserError(
        f"{type(engine).__name__} failed the start-up check of a weight swap with this model: {finding}. "
        "Training would use wrong logprobs. Set generator.engine to another engine: torch or vllm."
    )

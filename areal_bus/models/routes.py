"""The experts that a token was routed to, as an answer holds them. It needs no torch.

A sampled token's *route* is the experts, in each layer, of the pass that sampled it. A turn's first token has
none, because that pass read a prompt, which answers share. An answer holds a fingerprint of each route, and
with `experts.replay_routing` the routes too. N counts tokens, L layers, and K the experts chosen in one.
"""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from areal_bus.config.schema import MAX_GROUP_BYTES, Config
from areal_bus.errors import UserError
from areal_bus.models.source import tensor_shapes, text_config
from areal_bus.records import FLOAT32, ROUTING, Answer

ONE_LAYER = 256  # a fingerprint modulo this is that of one layer, which the token's id picks
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_k", "moe_topk")
_OF_EXPERTS = re.compile(r"(?:^|\.)layers\.(\d+)\.(?:\w+\.)?experts\.")


class ExpertShape(NamedTuple):
    layers: list[int]  # the numbers of those that have experts
    experts: int
    chosen: int

    @property
    def route_bytes(self) -> int:
        return len(self.layers) * self.chosen * route_dtype(self.experts).itemsize


class Routed(NamedTuple):
    """The tokens of a path whose pass has a stored route. Each is the token before the one that holds it."""

    places: NDArray[np.int64]  # in the path
    rows: NDArray[np.int64]  # of the answer's routes
    fingerprints: NDArray[np.int64]


def routed_by_path(answer: Answer, prompt_tokens: int) -> list[Routed | None]:
    """For each of `answer.paths`."""
    if not answer.raw_routes:
        return [None] * (len(answer.branches) + 1)
    found_N = answer.arrays[ROUTING].astype(np.int64)
    holders_R = np.flatnonzero(found_N)
    rows_N = np.full(len(found_N), -1, np.int32)
    rows_N[holders_R - 1] = np.arange(len(holders_R))
    numbered = answer.model_copy(update={"raw_ids": rows_N.tobytes()})  # the same tree, with rows for ids
    routed: list[Routed | None] = []
    for path in numbered.paths(np.full(prompt_tokens, -1, np.int32)):
        places = np.flatnonzero(path.ids[:-1] >= 0)
        rows = path.ids[places].astype(np.int64)
        routed.append(Routed(places, rows, found_N[holders_R[rows]]))
    return routed


def expert_shape(model: Path) -> ExpertShape | None:
    """None for a dense model."""
    config = text_config(model)
    experts, chosen = (next(filter(None, map(config.get, keys)), None) for keys in (_COUNTS, _CHOSEN))
    if not (isinstance(experts, int) and isinstance(chosen, int)):
        return None
    layers = range(config.get("num_hidden_layers") or 0)  # more may be stored, to predict several tokens
    matches = (_OF_EXPERTS.search(name) for name in tensor_shapes(model) if not name.startswith("mtp."))
    stored = {int(match[1]) for match in matches if match}
    return ExpertShape([layer for layer in layers if layer in stored or not stored], experts, chosen)


def route_dtype(experts: int) -> np.dtype[Any]:
    return np.dtype("u1" if experts <= 256 else "<u2")


def routing_bytes(config: Config, model: Path) -> int:
    """What recording adds to each token of an answer. 0 if nothing is to be recorded."""
    shape = expert_shape(model) if config.experts.compare_routing else None
    if shape and config.experts.replay_routing:
        return FLOAT32.itemsize + shape.route_bytes
    is_sampled = not config.algorithm.resolved.is_supervised
    return FLOAT32.itemsize if shape and is_sampled and _fits(config, FLOAT32.itemsize) else 0


def require_replayable(config: Config, model: Path) -> None:
    if not config.experts.replay_routing:
        return
    if not (size := routing_bytes(config, model)):
        raise UserError(f"experts.replay_routing would have no effect: model {config.model} has no experts.")
    if not _fits(config, size):
        raise UserError(
            f"experts.replay_routing adds {size} bytes to each token, so one task's answers may hold "
            f"{MAX_GROUP_BYTES // (config.bytes_per_token + size)} tokens in all. "
            "Lower rollout.group_size or rollout.max_new_tokens."
        )


def fingerprints(
    ids_N: Any, routes_NLK: Any, experts: int, convert: Callable[[Any], Any] = np.asarray
) -> Any:
    """From 256 up to 2^24, which fp32 holds exactly. The order of a layer's experts makes no difference.

    It works on numpy's arrays, or on torch's if `convert` makes one of those from one of numpy's.
    """
    tokens, layers, _ = routes_NLK.shape
    by_layer_NL = convert(_codes(layers, experts))[convert(np.arange(layers)[:, None]), routes_NLK].sum(-1)
    one_layer_N = by_layer_NL[convert(np.arange(tokens)), ids_N % layers]
    return (by_layer_NL.sum(-1) % 65535 + 1) * ONE_LAYER + one_layer_N % ONE_LAYER


@cache
def _codes(layers: int, experts: int) -> NDArray[np.int64]:
    """A random number for each expert of each layer, the same on every machine."""
    codes = [xxhash.xxh32_intdigest(str(number).encode()) for number in range(layers * experts)]
    return np.array(codes, np.int64).reshape(layers, experts)


def _fits(config: Config, added_bytes: int) -> bool:
    tokens = config.rollout.group_size * config.rollout.max_new_tokens
    return tokens * (config.bytes_per_token + added_bytes) <= MAX_GROUP_BYTES

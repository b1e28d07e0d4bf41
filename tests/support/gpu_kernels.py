"""The trainer's GPU path on a CPU, with real numbers.

Only the two flash kernels have stand-ins. torch's `varlen_attn` and its autograd glue are the real ones.
"""

import math
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from unittest import mock

import torch

from areal_bus.learning import kernels
from areal_bus.models import flash


class FlashStandIn:
    """It follows FlashAttention's documented rule: a segment's last query is aligned with its last key."""

    def __init__(self):
        self.calls = Counter()
        self.fault = None  # or "misaligned", "no window", "wrong backward", "log base 2"

    def forward(self, query, key, value, query_starts, key_starts, most_queries, most_keys, *rest, **options):
        self.calls["forward"] += 1
        assert query.dtype == key.dtype == value.dtype == torch.bfloat16
        assert query.shape[2] == key.shape[2] == value.shape[2] <= 256 and query.shape[2] % 8 == 0
        assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        assert query_starts.dtype == key_starts.dtype == torch.int32
        assert (query_starts[-1], query_starts.diff().max()) == (len(query), most_queries)
        assert (key_starts[-1], key_starts.diff().max()) == (len(key), most_keys)
        output, log_sums = torch.empty_like(query), torch.empty(query.shape[1], len(query))
        with torch.autocast("cpu", enabled=False):
            for rows, columns, scores, _ in self._segments(query, key, query_starts, key_starts, options):
                log_sums[:, rows] = scores.logsumexp(-1) / (math.log(2) if self.fault == "log base 2" else 1)
                output[rows] = (scores.softmax(-1) @ _by_head(value[columns], query)).transpose(0, 1)
        return output, log_sums, *(torch.empty(0) for _ in range(3))

    def backward(self, gradient, query, key, value, output, logs, query_starts, key_starts, *_, **options):
        self.calls["backward"] += 1
        to_query, to_key, to_value = map(torch.empty_like, (query, key, value))
        for rows, columns, scores, scale in self._segments(query, key, query_starts, key_starts, options):
            weights = (scores - logs[:, rows, None]).exp()  # as in the kernel, from the forward pass's log
            parts = gradient[rows], output[rows], query[rows], key[columns], value[columns]
            to_output, outputs, queries, keys, values = (_by_head(part, query) for part in parts)
            mean = 0 if self.fault == "wrong backward" else (to_output * outputs).sum(-1, keepdim=True)
            to_scores = weights * (to_output @ values.mT - mean) * scale
            to_query[rows] = (to_scores @ keys).transpose(0, 1)
            for target, by_head in ((to_key, to_scores.mT @ queries), (to_value, weights.mT @ to_output)):
                target[columns] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
        return to_query, to_key, to_value

    def _segments(self, query, key, query_starts, key_starts, options):
        scale = options.get("scale") or query.shape[-1] ** -0.5
        left = -1 if self.fault == "no window" else options["window_size_left"]
        assert options["window_size_right"] == 0
        for rows, columns in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
            queries, keys = _by_head(query[slice(*rows)], query), _by_head(key[slice(*columns)], query)
            before = 0 if self.fault == "misaligned" else keys.shape[1] - queries.shape[1]
            distance = torch.arange(queries.shape[1])[:, None] + before - torch.arange(keys.shape[1])
            hidden = (distance < 0) | ((distance > left) & (left >= 0))
            scores = (queries @ keys.mT * scale).masked_fill(hidden, -torch.inf)
            yield slice(*rows), slice(*columns), scores, scale


def _by_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)


@contextmanager
def gpu_kernels_on_the_cpu(backend="aot_eager"):
    """aot_eager traces, guards and splits the backward pass as Inductor does, but builds no C++."""
    stand_in = FlashStandIn()
    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("_flash_attention_forward", stand_in.forward, "CPU")
        library.impl("_flash_attention_backward", stand_in.backward, "CPU")
        for owner, name, replacement in (
            (kernels, "is_gpu", lambda _: True),
            (flash, "has_flash_attention", lambda _, dtype: dtype == torch.bfloat16),
            (flash, "has_flash_attention_3", lambda _: False),
            (torch, "compile", partial(torch.compile, backend=backend)),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.enter_context(torch._dynamo.config.patch(run_gc_after_compile=False))  # which is slow
        stack.callback(torch.compiler.reset)
        yield stand_in


def compiled_graphs():
    """In this process so far."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]

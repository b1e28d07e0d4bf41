"""The two operations of a gated delta net that mix tokens, in plain torch, for any device.

Each head keeps a K x V state. With unit keys and queries, a token does this:

    state = exp(log_decay) * state
    state = state + beta * outer(key, value - key @ state)
    output = query @ state / sqrt(K)
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.activations import ACT2FN

_CHUNK_SIZES = (8, 16, 32, 64)  # a short sequence takes a small one, so that little is padding
_FORGOTTEN = -30.0  # a smaller log decay counts as zero, because a CPU is very slow on denormal numbers


class Convolution(NamedTuple):
    """A causal filter of W tokens on each of C channels."""

    weight_CW: Tensor
    bias_C: Tensor | None
    activation: str | None

    @property
    def tail(self) -> int:
        """How many earlier tokens a token sees."""
        return self.weight_CW.shape[1] - 1


class DeltaInputs(NamedTuple):
    """Queries and keys are not yet normalised."""

    query_THK: Tensor
    key_THK: Tensor
    value_THV: Tensor
    log_decay_TH: Tensor
    beta_TH: Tensor

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.key_THK.shape[1], self.key_THK.shape[2], self.value_THV.shape[2]

    def select(self, tokens_N: Tensor) -> "DeltaInputs":
        return DeltaInputs(*(tensor.index_select(0, tokens_N) for tensor in self))


class _Chunks(NamedTuple):
    """Sequences, longest first, in N chunks of L tokens: all first chunks, then all second ones and so on."""

    tokens_NL: Tensor  # padding repeats a sequence's last token
    is_real_NL: Tensor
    counts: list[int]  # of first chunks, of second ones and so on
    sequences_B: Tensor


class Sequences:
    """The lengths of sequences that lie end to end. All layers share the indices that are made from them."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self._device = lengths, device

    @cached_property
    def starts(self) -> Tensor:
        """With the end of the last one."""
        return torch.tensor([0, *accumulate(self.lengths)], device=self._device)

    @cached_property
    def chunked(self) -> tuple[list[_Chunks], Tensor, Tensor]:
        """The chunks of each size. Then the place among them all of each token, and of each sequence."""
        lengths = np.array(self.lengths)
        starts, longest_first = lengths.cumsum() - lengths, np.argsort(-lengths, kind="stable")
        sizes = np.take(_CHUNK_SIZES, np.searchsorted(_CHUNK_SIZES, lengths), mode="clip")
        batches, token_places, end = [], np.empty(lengths.sum(), np.int64), 0
        for size in np.unique(sizes)[::-1]:
            members = longest_first[sizes[longest_first] == size]
            firsts = np.arange(0, lengths[members[0]], size)
            counts = np.searchsorted(-lengths[members], -firsts)
            owners = np.concatenate([members[:count] for count in counts])[:, None]
            offsets = np.repeat(firsts, counts)[:, None] + np.arange(size)
            is_real = offsets < lengths[owners]
            tokens = starts[owners] + np.minimum(offsets, lengths[owners] - 1)
            token_places[tokens[is_real]] = end + np.flatnonzero(is_real)
            end += tokens.size
            batches.append(
                _Chunks(self._put(tokens), self._put(is_real), counts.tolist(), self._put(members))
            )
        return batches, self._put(token_places), self._put(np.argsort(longest_first))

    def _put(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def convolve(inputs_BLC: Tensor, convolution: Convolution) -> Tensor:
    """The outputs of the tokens that follow the first `tail`."""
    weight_CW, bias_C, activation = convolution
    sums: Tensor = _Filter.apply(inputs_BLC, weight_CW, bias_C)  # type: ignore[no-untyped-call]
    return ACT2FN[activation](sums) if activation else sums


class _Filter(torch.autograd.Function):
    """Sums of shifted rows, in fp32. Autograd would make a whole new gradient for each shift."""

    @staticmethod
    def forward(context: Any, inputs_BLC: Tensor, weight_CW: Tensor, bias_C: Tensor | None) -> Tensor:
        context.save_for_backward(inputs_BLC, weight_CW)
        shifted, weight_WC = _shifted(inputs_BLC.float(), weight_CW), weight_CW.T.contiguous().float()
        sums = shifted[0] * weight_WC[0]
        for rows, weight_C in zip(shifted[1:], weight_WC[1:], strict=True):
            sums.addcmul_(rows, weight_C)
        return (sums if bias_C is None else sums.add_(bias_C)).to(inputs_BLC.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        inputs_BLC, weight_CW = context.saved_tensors
        gradient, to_inputs = gradient.float(), torch.zeros_like(inputs_BLC, dtype=torch.float32)
        for rows, weight_C in zip(
            _shifted(to_inputs, weight_CW), weight_CW.T.contiguous().float(), strict=True
        ):
            rows.addcmul_(gradient, weight_C)
        to_weight, to_bias = None, gradient.sum((0, 1)) if context.needs_input_grad[2] else None
        if context.needs_input_grad[1]:
            shifted = _shifted(inputs_BLC.float(), weight_CW)
            to_weight = torch.stack([(gradient * rows).sum((0, 1)) for rows in shifted], 1)
        return to_inputs, to_weight, to_bias


def _shifted(inputs_BLC: Tensor, weight_CW: Tensor) -> list[Tensor]:
    """For each of the W weights, a view of the tokens that it multiplies."""
    width = weight_CW.shape[1]
    return [inputs_BLC.narrow(1, shift, inputs_BLC.shape[1] - width + 1) for shift in range(width)]


def scan(inputs: DeltaInputs, sequences: Sequences, states_BHKV: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's output and each sequence's last state, from the first states (or from zeros)."""
    batches, token_places_T, sequence_places_B = sequences.chunked
    outputs, last_states = [], []
    with torch.autocast(token_places_T.device.type, enabled=False):
        for chunks in batches:
            if states_BHKV is None:
                first = inputs.log_decay_TH.new_zeros(chunks.counts[0], *inputs.state_shape).float()
            else:
                first = states_BHKV.index_select(0, chunks.sequences_B)
            outputs_NHLV, last = _scan_chunks(inputs, chunks, first)
            outputs.append(outputs_NHLV.transpose(1, 2).to(inputs.value_THV.dtype).flatten(0, 1))
            last_states += last
    return _gathered(outputs, token_places_T), _gathered(last_states, sequence_places_B)


def step(inputs: DeltaInputs, states_THKV: Tensor) -> Tensor:
    """The output of one more token of each sequence. The states change in place."""
    query, key, value, log_decay, beta = (tensor.float().flatten(0, 1)[:, None] for tensor in inputs)
    query, key = _normalised(query, key)
    states = states_THKV.view(-1, *states_THKV.shape[2:]).mul_(_decay(log_decay)[..., None])
    recalled, predicted = (torch.cat([query, key], 1) @ states).split(1, 1)
    written = beta[..., None] * (value - predicted)
    states.addcmul_(key.mT, written)
    output: Tensor = recalled + (query * key).sum(-1, keepdim=True) * written
    return output.view_as(inputs.value_THV).to(inputs.value_THV.dtype)


def _scan_chunks(inputs: DeltaInputs, chunks: _Chunks, states: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The outputs, and the last states in parts. Within a chunk, tokens are related by matrix products."""
    query, key, value, log_decay, beta = (
        tensor.unflatten(0, chunks.tokens_NL.shape).transpose(1, 2).contiguous().float()
        for tensor in inputs.select(chunks.tokens_NL.flatten())
    )
    query, key = _normalised(query, key)
    log_decay, beta = (tensor * chunks.is_real_NL[:, None] for tensor in (log_decay, beta))
    total_NHL1 = log_decay.cumsum(-1)[..., None]
    identity_LL = torch.eye(beta.shape[-1], device=beta.device)
    between_NHLL = _decay((total_NHL1 - total_NHL1.mT).tril()).tril()
    # What a token writes depends on what earlier ones wrote: a triangular system. Its decays factor out.
    system_NHLL = (key @ key.mT * beta[..., None]).tril(-1)
    inverse_NHLL = torch.linalg.solve_triangular(system_NHLL, identity_LL, upper=False, unitriangular=True)
    by_chunk = (
        query,
        key,
        value,
        inverse_NHLL * between_NHLL * beta[..., None, :],
        query @ key.mT * between_NHLL,
        _decay(total_NHL1),
        _decay(total_NHL1[..., -1:, :] - total_NHL1),
    )
    outputs, ended = [], []
    # Split and joined once. Indexing would make a gradient of the whole length for each chunk.
    for queries, keys, values, writes, reads, from_start, to_end in zip(
        *(tensor.split(chunks.counts) for tensor in by_chunk), strict=True
    ):
        if len(keys) < len(states):
            states, last = states.split([len(keys), len(states) - len(keys)])
            ended.append(last.clone())  # or the view would keep the others' states too
        written = writes @ (values - from_start * (keys @ states))
        outputs.append(from_start * (queries @ states) + reads @ written)
        states = torch.addcmul(keys.mT @ (to_end * written), states, from_start[..., -1:, :])
    return torch.cat(outputs), [states, *reversed(ended)]


def _normalised(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    query_factor, key_factor = (((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    return query * (query_factor * key.shape[-1] ** -0.5), key * key_factor


def _decay(log_decay: Tensor) -> Tensor:
    return torch.threshold(log_decay, _FORGOTTEN, -torch.inf).exp()


def _gathered(parts: Iterable[Tensor], places: Tensor) -> Tensor:
    first, *rest = parts
    return (torch.cat([first, *rest]) if rest else first).index_select(0, places)

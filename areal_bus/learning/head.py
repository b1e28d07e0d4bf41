"""From hidden states to the sampled tokens' logprobs, with logits for only a chunk of tokens at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from areal_bus.learning.gradients import multiplying_dtype, weight_gradient, with_added_gradients
from areal_bus.learning.nucleus import find_edges, membership
from areal_bus.models import onednn, self_check
from areal_bus.models.causal import CausalModel

_CPU_ROWS = 8  # of logits at a time in elementwise kernels, so that they stay in the processor's cache
_CPU_TRIAL_TOKENS = 16
_TRIAL_NUCLEUS_SIZES = (8, 0, 32, 1, 500)


class Head:
    """Calling it gives a row of logprobs and, if asked for, a row of entropies, of the whole distribution.

    Given the sizes of the tokens' nuclei, on the CPU, it adds a last row: the log of each one's probability.
    """

    def __init__(self, model: CausalModel, temperature: float, chunk_tokens: int, entropies: bool) -> None:
        self._model, self._temperature, self._chunk_tokens = model, temperature, chunk_tokens
        self._entropies = entropies
        self.fused: _LogitKernels | None = None
        self.keeps_logits = False  # whether the fused head holds them all for the backward pass
        self.expects_top_p = False  # only then is the fused head checked, and used, with nuclei

    def __call__(self, hidden_NE: Tensor, ids_N: Tensor, sizes_N: Tensor | None = None) -> Tensor:
        if self.fused and (sizes_N is None or self.expects_top_p):
            return self._fused(self.fused, hidden_NE, ids_N, sizes_N)
        return self._plain(hidden_NE, ids_N, sizes_N)

    @torch.enable_grad()
    def try_to_fuse(self, compiled: bool) -> None:
        """Call it where the head's weight is whole and on its device, under the trainer's autocast."""
        layer = self._model.pretrained.get_output_embeddings()
        if layer.bias is not None or self._model.soft_cap:
            return
        weight_VE, dtype = layer.weight, multiplying_dtype(layer.weight)
        # Try more than one chunk, where that is cheap. The compiler tunes for the sizes that it sees first.
        tokens = self._chunk_tokens * 3 // 2 + 1
        tokens = min(tokens, _CPU_TRIAL_TOKENS) if weight_VE.is_cpu else tokens
        (hidden_NE,) = self_check.random_tensors([(tokens, weight_VE.shape[1])], weight_VE.device, dtype)
        ids_N = torch.arange(tokens, device=weight_VE.device) * 7 % len(weight_VE)
        inputs = [hidden_NE, weight_VE] if weight_VE.requires_grad else [hidden_NE]

        def trial(head: Callable[..., Tensor]) -> self_check.Results:
            results = [*self_check.with_gradients(head(hidden_NE, ids_N), inputs)]
            if self.expects_top_p:
                sizes_N = torch.tensor((_TRIAL_NUCLEUS_SIZES * tokens)[:tokens])
                results += self_check.with_gradients(head(hidden_NE, ids_N, sizes_N), inputs)
            if weight_VE.is_cpu:  # on a CPU, an unsharded trainer adds to the gradient in place
                return [*results, *with_added_gradients(head(hidden_NE, ids_N), hidden_NE, [weight_VE])]
            return results

        kernels = _LogitKernels(self._model.logit_scale / self._temperature, self._entropies, compiled)
        fast = partial(trial, partial(self._fused, kernels))
        if self_check.agrees("fused head", fast, trial(self._plain), self_check.tolerance(dtype)):
            self.fused = kernels

    def _fused(
        self, kernels: "_LogitKernels", hidden_NE: Tensor, ids_N: Tensor, sizes_N: Tensor | None = None
    ) -> Tensor:
        weight_VE = self._model.pretrained.get_output_embeddings().weight
        keeps = self.keeps_logits and torch.is_grad_enabled()
        rows: Tensor = _FusedHead.apply(  # type: ignore[no-untyped-call]
            hidden_NE, weight_VE, ids_N, sizes_N, self._chunk_tokens, kernels, keeps
        )
        return rows

    def _plain(self, hidden_NE: Tensor, ids_N: Tensor, sizes_N: Tensor | None = None) -> Tensor:
        chunks = _chunks(self._chunk_tokens, hidden_NE, ids_N, sizes_N)
        # The backward pass recomputes each chunk's logits, except the last chunk's, which it needs first.
        recomputed = [checkpoint(self._read_logits, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        return torch.cat([*recomputed, self._read_logits(*chunks[-1])], dim=1)

    def _read_logits(self, hidden_CE: Tensor, ids_C: Tensor, sizes_C: Tensor | None = None) -> Tensor:
        logits_CV = self._model.logits(hidden_CE)
        if self._temperature != 1:
            logits_CV = logits_CV / self._temperature
        logprobs_CV = logits_CV.log_softmax(-1)
        rows = [logprobs_CV.gather(-1, ids_C[:, None])[:, 0]]
        if self._entropies:
            rows.append(-(logprobs_CV.exp() * logprobs_CV).sum(-1))
        if sizes_C is not None:
            members_CV = membership(logits_CV.detach(), find_edges(logits_CV, ids_C, sizes_C, 1.0))
            rows.append((logprobs_CV.exp() * members_CV.scatter_(1, ids_C[:, None], 1.0)).sum(-1).log())
        return torch.stack(rows)


def _chunks(size: int, *given: Tensor | None) -> list[tuple[Tensor, ...]]:
    """The short chunk comes first, because only the last one's logits are not computed twice."""
    tensors = [tensor for tensor in given if tensor is not None]
    whole, rest = divmod(len(tensors[0]), size)
    sizes = [rest] * bool(rest) + [size] * whole
    return list(zip(*(tensor.split(sizes) for tensor in tensors), strict=True))


class _LogitKernels:
    """The work on a chunk's logits, which leaves no fp32 copy of them in memory."""

    def __init__(self, scale: float, entropies: bool, compiled: bool) -> None:
        self._scale, self._entropies, self._compiled = scale, entropies, compiled
        self._read: Callable[..., Tensor] = _compiled(_read) if compiled else _read
        self._differentiate: Callable[..., None] = _compiled(_differentiate) if compiled else _differentiate

    def read(self, logits_CV: Tensor, ids_C: Tensor) -> Tensor:
        parts = self._split(logits_CV, ids_C)
        return torch.cat([self._read(*part, self._scale, self._entropies) for part in parts])

    def read_nuclei(self, logits_CV: Tensor, ids_C: Tensor, sizes_C: Tensor, read_CR: Tensor) -> Tensor:
        """As `find_edges`, but the last column is the log of the nucleus's probability."""
        edges_C3 = find_edges(logits_CV, ids_C, sizes_C, self._scale)
        edges_C3[:, 2] = (edges_C3[:, 2] - read_CR[:, 0]).nan_to_num(torch.nan, posinf=0.0)
        return edges_C3

    def differentiate(self, *by_token: Tensor) -> None:
        """Takes the tensors that `_differentiate` takes."""
        for part in self._split(*by_token):
            self._differentiate(*part[:4], self._scale, self._entropies, *part[4:])

    def _split(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        if self._compiled or not tensors[0].is_cpu:
            return iter([tensors])
        return zip(*(tensor.split(_CPU_ROWS) for tensor in tensors), strict=True)


def _compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Compile once for all chunk sizes, so that the code that trains is the code that was checked."""
    compiled = torch.compile(kernel, dynamic=False)

    def call(logits_CV: Tensor, *others: Any) -> Any:
        # Copies of the small tensors, or the compiler would tell one chunk's view from another's.
        contiguous = torch.contiguous_format
        copies = [arg.clone(memory_format=contiguous) if isinstance(arg, Tensor) else arg for arg in others]
        for tensor in filter(torch.is_tensor, (logits_CV, *copies)):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch.autocast(logits_CV.device.type, torch.bfloat16, enabled=False, cache_enabled=False):
            return compiled(logits_CV, *copies)

    return call


def _read(logits_CV: Tensor, ids_C: Tensor, scale: float, entropies: bool) -> Tensor:
    """R columns: the log of the softmax's denominator, the token's logprob, and perhaps the entropy."""
    scaled_CV = logits_CV.float() if scale == 1 else logits_CV.float() * scale
    log_total_C1 = scaled_CV.logsumexp(-1, keepdim=True)
    columns = [log_total_C1, logits_CV.gather(-1, ids_C[:, None]).float() * scale - log_total_C1]
    if entropies:
        logprobs_CV = scaled_CV - log_total_C1
        columns.append(-(logprobs_CV.exp() * logprobs_CV).sum(-1, keepdim=True))
    return torch.cat(columns, 1)


def _differentiate(
    logits_CV: Tensor,
    ids_C: Tensor,
    read_CR: Tensor,
    gradient_CR: Tensor,
    scale: float,
    entropies: bool,
    nuclei_C3: Tensor | None = None,
) -> None:
    """Overwrites the logits with their gradient. `gradient_CR` has a column for each row of the head."""
    logprobs_CV = torch.add(-read_CR[:, :1], logits_CV, alpha=scale)
    to_sampled_C1 = gradient_CR[:, :1] * scale
    slopes = to_sampled_C1
    if entropies:
        slopes = slopes + (logprobs_CV + read_CR[:, 2:]) * (gradient_CR[:, 1:2] * scale)
    if nuclei_C3 is not None:  # the gradient of the log of its mass is p * (membership / mass - 1)
        to_log_mass_C1 = gradient_CR[:, -1:] * scale
        to_mass_C1 = to_log_mass_C1 / nuclei_C3[:, 2:].exp()
        slopes = membership(logits_CV, nuclei_C3).mul_(-to_mass_C1).add_(slopes + to_log_mass_C1)
        missing_C1 = 1 - membership(logits_CV.gather(-1, ids_C[:, None]), nuclei_C3)  # it is always a member
        to_sampled_C1 = to_sampled_C1 + to_mass_C1 * missing_C1 * read_CR[:, 1:2].exp()
    gradient_CV = logprobs_CV.exp_().mul_(-slopes)
    if torch.compiler.is_compiling():  # the compiler fuses a comparison with the rest, but not a scatter
        is_sampled_CV = torch.arange(logits_CV.shape[1], device=ids_C.device) == ids_C[:, None]
        gradient_CV += is_sampled_CV * to_sampled_C1
    else:
        gradient_CV.scatter_add_(1, ids_C[:, None], to_sampled_C1)
    logits_CV.copy_(gradient_CV)


class _FusedHead(torch.autograd.Function):
    """Unless `keeps` is set, the backward pass recomputes the logits of every chunk but the last."""

    @staticmethod
    def forward(
        context: Any,
        hidden_NE: Tensor,
        weight_VE: Tensor,
        ids_N: Tensor,
        sizes_N: Tensor | None,
        chunk_tokens: int,
        kernels: _LogitKernels,
        keeps: bool,
    ) -> Tensor:
        dtype = multiplying_dtype(weight_VE)
        hidden_NE, cast_VE = hidden_NE.to(dtype), weight_VE.to(dtype)
        parts, nuclei, context.logits = [], [], []
        for hidden_CE, ids_C, *sizes in _chunks(chunk_tokens, hidden_NE, ids_N, sizes_N):
            if not keeps:
                context.logits.clear()
            context.logits.append(onednn.product(hidden_CE, cast_VE))
            parts.append(kernels.read(context.logits[-1], ids_C))
            if sizes:
                nuclei.append(kernels.read_nuclei(context.logits[-1], ids_C, sizes[0], parts[-1]))
        read_NR, nuclei_N3 = torch.cat(parts), torch.cat(nuclei) if nuclei else None
        context.save_for_backward(hidden_NE, weight_VE, cast_VE, ids_N, read_NR, nuclei_N3)
        context.chunk_tokens, context.kernels = chunk_tokens, kernels
        rows_RN = read_NR[:, 1:].T.contiguous()
        return rows_RN if nuclei_N3 is None else torch.cat([rows_RN, nuclei_N3[:, 2:].T])

    @staticmethod
    def backward(context: Any, gradient_RN: Tensor) -> tuple[Tensor | None, ...]:
        hidden_NE, weight_VE, cast_VE, ids_N, read_NR, nuclei_N3 = context.saved_tensors
        to_hidden_NE, to_weight_VE = torch.empty_like(hidden_NE), None
        by_token = hidden_NE, to_hidden_NE, ids_N, read_NR, gradient_RN.T.contiguous(), nuclei_N3
        for hidden_CE, to_hidden_CE, *rest in reversed(_chunks(context.chunk_tokens, *by_token)):
            logits_CV = context.logits.pop() if context.logits else onednn.product(hidden_CE, cast_VE)
            context.kernels.differentiate(logits_CV, *rest)
            to_hidden_CE.copy_(onednn.product(logits_CV, cast_VE.T))
            to_weight_VE = weight_gradient(weight_VE, logits_CV, hidden_CE, to_weight_VE)
            del logits_CV
        return to_hidden_NE, to_weight_VE, None, None, None, None, None

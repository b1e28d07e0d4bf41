"""Stand-ins for `fla` and `causal_conv1d`, with their signatures and their demands, a token at a time."""

import sys
from collections import Counter
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise

import torch
import torch.nn.functional as F


def token_by_token(query, key, value, log_decay, beta, state):
    """The gated delta rule as its paper writes it, for one sequence: the outputs and the last state."""
    query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query.float(), key.float()))
    outputs = []
    for q, k, v, g, b in zip(query, key, value.float(), log_decay, beta.float(), strict=True):
        state = state * g.exp()[:, None, None]
        state = state + k[:, :, None] * (b[:, None] * (v - (k[:, :, None] * state).sum(1)))[:, None]
        outputs.append((q[:, :, None] * state).sum(1) / q.shape[1] ** 0.5)
    return torch.stack(outputs).to(value.dtype), state


class StandIn:
    def __init__(self, refuses_the_cpu):
        self.calls, self._refuses = Counter(), refuses_the_cpu
        self.fault = None  # or "no first state", "no gradient of the first state", "stale state", "no silu"

    def chunk_gated_delta_rule(
        self,
        q,
        k,
        v,
        g,
        beta,
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=False,
        cu_seqlens=None,
    ):
        self._enter("chunk", q)
        assert use_qk_l2norm_in_kernel and output_final_state and len(q) == 1
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and g.dtype == torch.float32
        assert cu_seqlens.dtype == torch.long and cu_seqlens[-1] == q.shape[1]
        if initial_state is None or self.fault == "no first state":
            initial_state = torch.zeros(len(cu_seqlens) - 1, *k.shape[2:], v.shape[3])
        if self.fault == "no gradient of the first state":
            initial_state = initial_state.detach()
        assert initial_state.dtype == torch.float32
        results = [
            token_by_token(*(x[0, start:end] for x in (q, k, v, g, beta)), state)
            for (start, end), state in zip(pairwise(cu_seqlens.tolist()), initial_state, strict=True)
        ]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs)[None], torch.stack(states)

    def fused_recurrent_gated_delta_rule(
        self, q, k, v, g, *, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel
    ):
        self._enter("recurrent", q)
        assert use_qk_l2norm_in_kernel and output_final_state
        outputs, states = zip(*map(token_by_token, q, k, v, g, beta, initial_state), strict=True)
        return torch.stack(outputs), initial_state if self.fault == "stale state" else torch.stack(states)

    def causal_conv1d_fn(self, x, weight, bias=None, activation=None):
        self._enter("convolution", x)
        assert x.stride(1) == 1 and x.stride(2) % 8 == x.stride(0) % 8 == 0 and activation == "silu"
        padded = F.pad(x.float(), (weight.shape[1] - 1, 0))
        sums = F.conv1d(padded, weight.float()[:, None], bias, groups=len(weight))
        return (sums if self.fault == "no silu" else F.silu(sums)).to(x.dtype)

    def _enter(self, kernel, tensor):
        self.calls[kernel] += 1
        if self._refuses and tensor.is_cpu:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")


@contextmanager
def installed(refuses_the_cpu=False):
    """transformers looks for them when it first imports a model's file, and keeps what it finds."""
    stand_in = StandIn(refuses_the_cpu)
    names = ("fla", "fla.ops", "fla.ops.gated_delta_rule", "causal_conv1d")
    modules = {name: module_from_spec(ModuleSpec(name, None, is_package=True)) for name in names}
    for function in (stand_in.chunk_gated_delta_rule, stand_in.fused_recurrent_gated_delta_rule):
        setattr(modules["fla.ops.gated_delta_rule"], function.__name__, function)
    modules["causal_conv1d"].causal_conv1d_fn = stand_in.causal_conv1d_fn
    real = {name: sys.modules[name] for name in names if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield stand_in
    finally:
        for name in names:
            del sys.modules[name]
        sys.modules.update(real)

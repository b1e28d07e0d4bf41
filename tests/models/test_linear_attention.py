"""Gated delta nets on a row of many sequences, against the rule applied a token at a time."""

import random

import pytest
import torch
import torch.nn.functional as F
from structlog.testing import capture_logs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from areal_bus.models import delta_rule, linear_kernels
from areal_bus.models.causal import CausalModel, load_pretrained
from areal_bus.models.delta_rule import Convolution, DeltaInputs
from areal_bus.models.linear_kernels import LayerShape, choose_kernels
from areal_bus.models.pack import Fork, Pack, Tree
from areal_bus.models.recurrence import Kernels, TreeRecurrence
from areal_bus.models.self_check import random_tensors, with_gradients
from tests.support.fake_fla import token_by_token
from tests.support.families import kernels_in
from tests.support.hybrids import FAST_KERNELS, fast_kernels_on_the_cpu, hybrid_model
from tests.support.models import make_model

CPU, STATE = torch.device("cpu"), (2, 8, 4)
SHAPE = LayerShape(16, 4, False, "silu", STATE)


def random_pack(seed):
    """Forks at any token, forks of forks, and some with no tokens of their own."""
    chance, trees = random.Random(seed), []
    for _ in range(2):
        forks, lengths = [], []
        for _ in range(6):
            parent = chance.randrange(len(forks)) if forks else 0
            shared = chance.choice([lengths[parent], chance.randint(0, lengths[parent])]) if forks else 0
            own = chance.choice([0, 1, 2, 8, 9, 30, 64, 65, 140]) or int(not shared)
            forks.append(Fork(parent, shared, [0] * own))
            lengths.append(shared + own)
        trees.append(forks)
    return Pack(trees, CPU)


def random_inputs(tokens):
    """One head remembers for long, and one often forgets everything. Beta goes up to 2, as in OLMo."""
    query, key, value, decay, beta = (
        tensor.detach()
        for tensor in random_tensors(
            [(tokens, 2, 8), (tokens, 2, 8), (tokens, 2, 4), (tokens, 2), (tokens, 2)], CPU, torch.float32
        )
    )
    log_decay = -F.softplus(decay * 4 - 3) * torch.tensor([0.02, 10])
    return DeltaInputs(*(x.requires_grad_() for x in (query, key, value, log_decay, 2 * beta.sigmoid())))


def assert_same_on_each_path(pack, packed, alone, leaves):
    found = with_gradients(torch.cat([packed[path] for path in pack.paths]), leaves)
    expected = with_gradients(torch.cat([alone(path) for path in pack.paths]), leaves)
    for ours, plain in zip(found, expected, strict=True):
        assert (ours - plain).norm() < 1e-4 * plain.norm()


@pytest.mark.parametrize("seed", range(4))
def test_a_branch_goes_on_from_the_state_at_its_fork(seed):
    pack = random_pack(seed)
    inputs = random_inputs(len(pack.ids_T))

    def alone(path):
        return token_by_token(*(tensor[path] for tensor in inputs), torch.zeros(STATE))[0]

    assert_same_on_each_path(pack, pack.recurrence.scan(inputs, Kernels()), alone, inputs)


@pytest.mark.parametrize("width", [1, 2, 4, 7])
def test_a_branch_is_convolved_with_the_tokens_before_its_fork(width):
    pack = random_pack(width)
    leaves = random_tensors([(len(pack.ids_T), 6), (6, width), (6,)], CPU, torch.float32)
    inputs, weight, bias = leaves

    def alone(path):
        return F.silu(F.conv1d(F.pad(inputs[path].T, (width - 1, 0)), weight[:, None], bias, groups=6)).T

    packed = pack.recurrence.convolve(inputs, Convolution(weight, bias, "silu"), Kernels())
    assert_same_on_each_path(pack, packed, alone, leaves)


@torch.no_grad()
def test_steps_follow_the_rule():
    inputs, states = random_inputs(20), torch.zeros(1, *STATE)
    outputs = [delta_rule.step(inputs.select(torch.tensor([token])), states) for token in range(20)]
    torch.testing.assert_close((torch.cat(outputs), states[0]), token_by_token(*inputs, torch.zeros(STATE)))


class Written(TorchDispatchMode):
    """Counts the numbers in every new tensor, which bounds both memory and time."""

    numbers = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if not operator.is_view:
            self.numbers += sum(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
        return result


def cost_per_token(tree):
    pack = Pack([tree], CPU)
    inputs = random_inputs(len(pack.ids_T))
    with Written() as written:
        pack.recurrence.scan(inputs, Kernels()).sum().backward()
    return written.numbers / len(pack.ids_T)


def test_a_tokens_cost_forwards_and_backwards_does_not_grow_with_length_or_with_neighbours():
    usual = cost_per_token(Tree([0] * 64, [[0] * 256] * 2))
    assert cost_per_token(Tree([0] * 64, [[0] * 5120])) < 1.05 * usual
    assert cost_per_token(Tree([0] * 64, [[0] * 2048, *[[0] * 5] * 400])) < 1.05 * usual
    many_forks = [Fork(0, 0, [0] * 2048), *(Fork(0, 32 * turn, [0] * 30) for turn in range(1, 64))]
    assert cost_per_token(many_forks) < 1.05 * usual


@pytest.mark.parametrize(
    ("fault", "refused"),
    [
        (None, []),
        ("no first state", FAST_KERNELS[:1]),
        ("no gradient of the first state", FAST_KERNELS[:1]),
        ("stale state", FAST_KERNELS[1:2]),
        ("no silu", FAST_KERNELS[2:]),
    ],
)
def test_each_fast_kernel_is_used_only_if_it_is_right(fault, refused):
    with fast_kernels_on_the_cpu() as stand_in, capture_logs() as logs:
        stand_in.fault = fault
        kernels, names = choose_kernels([SHAPE], CPU, torch.bfloat16)
    assert kernels_in(logs, "warning") == refused
    assert names == [name for name in FAST_KERNELS if name not in refused]
    assert sum(ours is plain for ours, plain in zip(kernels, Kernels(), strict=True)) == len(refused)


def test_a_gpu_without_fla_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr(linear_kernels.importlib.util, "find_spec", lambda _: None)
    with capture_logs() as logs:
        assert choose_kernels([SHAPE], torch.device("cuda"), torch.bfloat16) == (Kernels(), [])
    assert "Install fla-core" in logs[0]["event"]


@pytest.mark.gpu
def test_the_real_kernels_agree_on_a_gpu():
    pytest.importorskip("fla")
    shape = LayerShape(8192, 4, False, "silu", (32, 128, 128))
    assert choose_kernels([shape], torch.device("cuda"), torch.bfloat16)[1][:2] == FAST_KERNELS[:2]


def loaded_with_warnings(pretrained):
    with capture_logs() as logs:
        model = CausalModel(pretrained)
    return model, [entry["event"] for entry in logs if entry["log_level"] == "warning"]


def test_the_probe_stops_packing_if_a_state_leaks_between_branches(tmp_path, monkeypatch):
    folder, build = hybrid_model(tmp_path), TreeRecurrence.__init__
    model, warnings = loaded_with_warnings(load_pretrained(folder, torch.float32))
    assert model.packs and not warnings
    monkeypatch.setattr(
        TreeRecurrence, "__init__", lambda self, lengths, _, device: build(self, [sum(lengths)], [-1], device)
    )
    model, warnings = loaded_with_warnings(load_pretrained(folder, torch.float32))
    assert not model.packs and warnings == ["this architecture runs one sequence at a time"]


def test_the_probe_stops_packing_if_a_layer_drops_its_keywords_however_little_that_changes(tmp_path):
    pretrained = load_pretrained(hybrid_model(tmp_path), torch.bfloat16)
    layer = pretrained.model.layers[2].linear_attn
    layer.out_proj.weight.data /= 1000
    layer.forward = lambda hidden_states, **_: type(layer).forward(layer, hidden_states)
    assert not loaded_with_warnings(pretrained)[0].packs


def test_a_hybrid_with_mamba_layers_runs_one_sequence_at_a_time(tmp_path):
    mamba = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "attn_layer_indices": [1]}
    model, warnings = loaded_with_warnings(
        load_pretrained(make_model(tmp_path, "bamba", **mamba), torch.float32)
    )
    assert not model.packs and warnings == ["this architecture runs one sequence at a time"]

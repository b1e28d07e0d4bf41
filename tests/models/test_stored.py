"""Swapping weights whose names or shapes differ between the disk and memory."""

import pytest
import torch

from areal_bus.errors import UserError
from areal_bus.models.causal import load_pretrained
from areal_bus.models.source import tensor_shapes
from areal_bus.models.stored import converted_tensors
from areal_bus.weights.tensors import load_into
from tests.support.models import edit_tensors, make_model


def with_experts(folder, seed):
    """More than ten, whose numbers sort in another order as text."""
    return make_model(
        folder, "qwen3_moe", seed, num_experts=12, num_experts_per_tok=1, moe_intermediate_size=8
    )


@pytest.fixture
def model(tmp_path):
    return load_pretrained(with_experts(tmp_path / "0", 0), torch.float32)


def test_experts_are_joined_as_transformers_joins_them(model, tmp_path):
    load_into(model, version := with_experts(tmp_path / "1", 1))
    expected = load_pretrained(version, torch.float32).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)


def test_no_tensor_is_read_before_its_turn(model, tmp_path):
    shapes, read = tensor_shapes(tmp_path / "0"), []

    def reader(name):
        return lambda: read.append(name) or torch.zeros(shapes[name])

    for _, tensor in converted_tensors(model, {name: reader(name) for name in [*shapes, "mtp.fc"]}):
        assert sum(torch.Size(shapes[name]).numel() for name in read) == tensor.numel()
        read.clear()


@pytest.mark.parametrize("parts", [["up"], ["gate", "up", "down"]])
def test_a_version_that_lacks_an_expert_changes_nothing(model, tmp_path, parts):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    missing = {f"model.layers.1.mlp.experts.11.{part}_proj.weight": None for part in parts}
    with pytest.raises(UserError, match="experts"):
        load_into(model, edit_tensors(with_experts(tmp_path / "1", 1), missing))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

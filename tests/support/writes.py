"""Comparing what two learners wrote."""

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from areal_bus.weights.manifest import MANIFEST


def stored_state(checkpoint):
    dcp_to_torch_save(checkpoint, whole := checkpoint.with_suffix(".pt"))
    return torch.load(whole)


def assert_same_writes(version, checkpoint, expected_version, expected_checkpoint):
    assert (version / MANIFEST).read_text() == (expected_version / MANIFEST).read_text()
    torch.testing.assert_close(stored_state(checkpoint), stored_state(expected_checkpoint), atol=0, rtol=0)

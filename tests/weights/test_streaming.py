"""Writing a weight file one tensor at a time."""

import pytest
import torch
from safetensors.torch import save_file

from areal_bus.weights import streaming


def test_a_file_written_in_pieces_is_the_one_that_safetensors_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_PIECE", 4)
    sources = {str(dtype): 9 * torch.rand(5, 3).T for dtype in streaming._TYPES}
    stored = {str(dtype): sources[str(dtype)].to(dtype).contiguous() for dtype in streaming._TYPES}
    for tensors in (sources, stored):
        tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3)}
    save_file(stored, tmp_path / "theirs", metadata={"format": "pt"})
    streaming.stream_to_file(tmp_path / "ours", stored, reversed(sources.items()))
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    with pytest.raises(ValueError, match="lacks empty"):
        streaming.stream_to_file(tmp_path / "ours", stored, list(sources.items())[:-1])

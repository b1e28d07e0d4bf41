"""Many sequences in one row of tokens, with no padding and each shared prefix only once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from areal_bus.models import blockwise
from areal_bus.models.attention import causal_attention
from areal_bus.models.recurrence import NO_TOKEN, TreeRecurrence
from areal_bus.models.visibility import Visibility

Ids = Sequence[int] | NDArray[np.int32]


class Tree(NamedTuple):
    """Sequences that start alike. Each branch attends to the trunk and to itself."""

    trunk: Ids
    branches: Sequence[Ids]


class Fork(NamedTuple):
    """A sequence in a tree of any depth: the first `shared` tokens of an earlier one, and then its own."""

    parent: int
    shared: int
    own: Ids


class Pack:
    def __init__(self, trees: Sequence[Tree | list[Fork]], device: torch.device) -> None:
        ids: list[Ids] = []
        positions, visible, previous = [], [], []
        self.paths: list[NDArray[np.int64]] = []
        """For each branch or fork in order, where its whole sequence lies in the row."""
        self.query_lengths: list[int] = []
        end = 0
        for tree in trees:
            paths: list[NDArray[np.int64]] = []
            for parent, shared, segment in _forks(tree) if isinstance(tree, Tree) else tree:
                own = np.arange(end, end + len(segment))
                path = np.concatenate([paths[parent][:shared], own]) if shared else own
                end += len(segment)
                paths.append(path)
                if len(segment):
                    ids.append(segment)
                    positions.append(np.arange(len(path) - len(segment), len(path)))
                    visible.append(path)
                    previous.append(int(path[-len(own) - 1]) if len(path) > len(own) else NO_TOKEN)
                    self.query_lengths.append(len(segment))
            self.paths += paths[1:] if isinstance(tree, Tree) else paths
        self.key_lengths = [len(path) for path in visible]
        self.recurrence = TreeRecurrence(self.query_lengths, previous, device)
        self.visibility = Visibility(self.query_lengths, self.key_lengths)
        self.ids_T, self.positions_T, self.visible_S = (
            torch.from_numpy(np.concatenate(parts).astype(np.int64)).to(device)
            for parts in (ids, positions, visible)
        )

    def attend(
        self,
        query_THD: Tensor,
        key_TKD: Tensor,
        value_TKD: Tensor,
        scale: float | None,
        window: int | None,
        soft_cap: float | None = None,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        if soft_cap or sinks_H is not None or not self.visibility.is_causal(window):
            seen = self.visible_S, self.visibility.places(window)
            return blockwise.attention(query_THD, key_TKD, value_TKD, *seen, scale, window, soft_cap, sinks_H)
        dtype = value_TKD.dtype
        if value_TKD.is_cpu:  # where attention's backward pass is 70 times slower in bf16 than in fp32
            query_THD, key_TKD, value_TKD = query_THD.float(), key_TKD.float(), value_TKD.float()
        segments = zip(
            query_THD.split(self.query_lengths),
            key_TKD.index_select(0, self.visible_S).split(self.key_lengths),
            value_TKD.index_select(0, self.visible_S).split(self.key_lengths),
            strict=True,
        )
        with torch.autocast(value_TKD.device.type, enabled=False):
            return torch.cat([causal_attention(*segment, scale, window) for segment in segments]).to(dtype)


def _forks(tree: Tree) -> list[Fork]:
    return [Fork(0, 0, tree.trunk), *(Fork(0, len(tree.trunk), branch) for branch in tree.branches)]

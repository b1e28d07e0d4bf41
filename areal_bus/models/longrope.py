"""Rotary embeddings that change with the length of the sequence: Phi-3's longrope.

Such a model reads a sequence of up to `switch` tokens with short frequencies, and all of a longer one with
long frequencies. transformers chooses by the longest sequence in the batch, so sequences would change each
other's logits. Here a token gets what it would if its sequence were alone and ended with it, as in sampling:

    position     0 ... switch - 1 | switch ...
    short pass   its logits       | (unused)
    long pass    (only read)      | its logits

Dynamic NTK scaling needs none of this. It starts past `max_position_embeddings`, where every run stops.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from areal_bus.errors import UserError


class LongRope:
    """Makes the model's rotary modules choose for each token by its position, unless `all_long` is set."""

    def __init__(self, pretrained: Any) -> None:
        self.all_long = False
        switches = _switches(pretrained.config.get_text_config())
        if len(switches) > 1:
            raise UserError("longrope with another original length in each kind of layer is not supported.")
        self.switch = min(switches, default=None)
        """The most tokens that are read with the short frequencies, or None in a model with no longrope."""
        for module in pretrained.modules():
            if type(module).__name__.endswith("RotaryEmbedding") and _switches(
                getattr(module, "config", None)
            ):
                module.forward = partial(self._tables, module.forward)

    def is_long(self, tokens: int) -> bool:
        return self.switch is not None and tokens > self.switch

    def has_just_grown_long(self, tokens: int) -> bool:
        """Such a sequence's cached keys have the short frequencies, and must be computed again."""
        return tokens - 1 == self.switch

    @contextmanager
    def reading_as_long(self, is_long: bool = True) -> Iterator[None]:
        before = self.all_long
        self.all_long = before or is_long
        try:
            yield
        finally:
            self.all_long = before

    def _tables(
        self, plain: Callable[..., Any], inputs: Tensor, position_ids: Tensor, *others: Any, **options: Any
    ) -> tuple[Tensor, ...]:
        """The cosines and sines. The module's own code makes both kinds, going by the largest position."""
        assert self.switch is not None
        with_a_long_one = F.pad(position_ids, (0, 1), value=self.switch)
        long = [table_1TD[:, :-1] for table_1TD in plain(inputs, with_a_long_one, *others, **options)]
        if self.all_long:
            return tuple(long)
        short = plain(inputs, position_ids.clamp(max=self.switch - 1), *others, **options)
        is_short_1T1 = position_ids[..., None] < self.switch
        return tuple(torch.where(is_short_1T1, *pair) for pair in zip(short, long, strict=True))


def _switches(config: Any) -> set[int]:
    rotary = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [part for part in rotary.values() if isinstance(part, dict)]
    return {
        part["original_max_position_embeddings"]
        for part in by_layer_type or [rotary]
        if part.get("rope_type") == "longrope"
    }

"""Putting together again the answers that were cut into pieces, which any rank may hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from areal_bus.learning.advantages import TrainingAnswer
from areal_bus.learning.ranks import Ranks
from areal_bus.learning.tokens import Tokens


class WholeAnswer(NamedTuple):
    answer: TrainingAnswer
    rows_RN: Tensor  # R numbers for each of its sampled tokens
    pieces: list[tuple[Tokens, slice]]  # those of this rank, and where each lies among the N


def join_pieces(pieces: Sequence[tuple[Tokens, Tensor]], ranks: Ranks) -> Iterator[WholeAnswer]:
    """Every rank gives R numbers a token for its pieces of a minibatch, and gets their whole answers."""
    sent, own = [], defaultdict(list)
    for tokens, rows_RN in pieces:
        assert tokens.piece
        sent.append((tokens.piece.answer, tokens.piece.sampled.start, rows_RN.cpu().numpy()))
        own[tokens.piece.answer].append((tokens, tokens.piece.sampled))
    received: dict[int, dict[int, NDArray[np.float32]]] = defaultdict(dict)
    for from_one_rank in ranks.exchange(sent):
        for number, start, rows in from_one_rank:
            received[number][start] = rows
    for number, places in own.items():
        tokens = places[0][0]
        joined = np.concatenate([rows for _, rows in sorted(received[number].items())], axis=1)
        whole = tokens.answers[0]._replace(piece=None)
        yield WholeAnswer(whole, torch.from_numpy(joined).to(tokens.device), places)

"""A turn's tokens as bytes. The controller stores and forwards them without reading them."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import msgpack

from areal_bus.engines.protocol import Completion


class Piece(NamedTuple):
    """A *stint* is one engine's work on a turn. Its pieces also repeat the tokens that it inherited.

    Two stints may go on differently from the same tokens, so their pieces are never joined.
    """

    call: str
    stint: str
    inherited: int
    start: int
    tokens: Completion

    def pack(self) -> bytes:
        packed: bytes = msgpack.packb([*self[:-1], pack_tokens(self.tokens)])
        return packed


def pack_tokens(tokens: Completion) -> bytes:
    """Answers store logprobs in fp32. An engine's lists may hold NumPy's or torch's scalars."""
    packed: bytes = msgpack.packb(vars(tokens), use_single_float=True, default=lambda scalar: scalar.item())
    return packed


def unpack_tokens(data: bytes) -> Completion:
    return Completion(**msgpack.unpackb(data))


def part(tokens: Completion, start: int, end: int) -> Completion:
    """Without the routing, which an engine gives only for a whole turn."""
    span = slice(start, end)
    return Completion(
        tokens.ids[span], tokens.logprobs[span], tokens.versions[span], tokens.nucleus_sizes[span]
    )


def extend(tokens: Completion, more: Completion) -> None:
    if more.routing:
        tokens.routing += [0] * (len(tokens.ids) - len(tokens.routing)) + more.routing
        tokens.routes += more.routes
    tokens.ids += more.ids
    tokens.logprobs += more.logprobs
    tokens.versions += more.versions
    tokens.nucleus_sizes += more.nucleus_sizes


def assemble(data: bytes) -> dict[str, Completion]:
    """By call, the tokens of its last stint. Pieces may overlap, and one after a gap is left out."""
    stints: dict[tuple[str, int, str], Completion] = {}
    for call, stint, inherited, start, new in _pieces(data):
        known = stints.setdefault((call, inherited, stint), Completion())
        if start == 0 and len(new.ids) >= len(known.ids):
            stints[call, inherited, stint] = new
        elif start <= len(known.ids):
            extend(known, part(new, len(known.ids) - start, len(new.ids)))
    in_order = sorted(stints.items(), key=lambda item: (item[0][1], len(item[1].ids)))
    return {call: tokens for (call, _, _), tokens in in_order if tokens.ids}


def _pieces(data: bytes) -> Iterator[Piece]:
    for call, stint, inherited, start, tokens in msgpack.Unpacker(io.BytesIO(data)):
        yield Piece(call, stint, inherited, start, unpack_tokens(tokens))

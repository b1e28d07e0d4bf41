"""Filling rows that have a recurrent state, with each shared prefix computed once.

A state can be copied only at the moment that its row has read just the shared tokens. So one row reads up to
where the rows part, is copied to each that goes another way, and these go on in the next pass.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

from areal_bus.engines.prefill import MOST_KEYS, Part, Row
from areal_bus.engines.prefix_cache import StatePrefixCache, shared_length
from areal_bus.engines.recurrent_cache import RecurrentCache


class _Shared(NamedTuple):
    """Rows that agree up to `end`. The first has read `start` tokens, and the others none."""

    rows: list[Row]
    start: int
    end: int


def plan_recurrent_passes(
    cache: RecurrentCache, prefixes: StatePrefixCache, is_long: bool, empty: list[Row], limit: int
) -> Iterator[list[Part]]:
    """As `plan_passes`. A pass has at most `limit` tokens, so a long prompt takes several."""
    by_known_prefix = defaultdict(list)
    for row in empty:
        known = sum(map(len, prefixes.find_state(row.ids, is_long)[0]))
        by_known_prefix[tuple(row.ids[:known])].append(row)
    waiting: deque[_Shared] = deque()
    for prefix, rows in by_known_prefix.items():
        pieces, state = prefixes.find_state(rows[0].ids, is_long)
        if pieces:
            cache.restore(rows[0].number, torch.cat(pieces))
        cache.restore_state(rows[0].number, state)
        waiting += _fork(cache, rows, len(prefix))
    while waiting:
        parts, running, room, keys = [], [], limit, 0
        while waiting and room and keys < MOST_KEYS:
            running.append(shared := waiting.popleft())
            first, end = shared.rows[0], min(shared.end, shared.start + room)
            parts.append(Part(first._replace(ids=first.ids[:end]), shared.start, None))
            room, keys = room - (end - shared.start), keys + end
        yield parts
        for shared, part in zip(running, parts, strict=True):
            if (read := len(part.row.ids)) < shared.end:
                waiting.append(shared._replace(start=read))
            else:
                waiting += _fork(cache, shared.rows, read)


def _fork(cache: RecurrentCache, rows: list[Row], read: int) -> list[_Shared]:
    """The first row has read the tokens that all share. It is copied to those that end or part here."""
    by_next_id, complete = defaultdict[int, list[Row]](list), list[Row]()
    for row in rows:
        (by_next_id[row.ids[read]] if len(row.ids) > read else complete).append(row)
    for row in (*complete, *(branch[0] for branch in by_next_id.values())):
        if row is not rows[0]:
            cache.move(rows[0].number, row.number, read)
    return [
        _Shared(branch, read, min(shared_length(branch[0].ids, row.ids) for row in branch))
        for branch in by_next_id.values()
    ]

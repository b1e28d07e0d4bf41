"""The keys and values of finished turns, for later calls that start with the same tokens.

They form a radix tree, so a prefix that several sequences share is kept once.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import NamedTuple

from torch import Tensor

HasEnded = Callable[[], bool]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(operator.ne, first, second)), min(len(first), len(second)))


@dataclass(eq=False)
class _Node:
    ids: list[int]
    entries_TW: Tensor  # for each token, the keys and values of all layers
    siblings: dict[int, "_Node"]  # its parent's children, by their first ids
    children: dict[int, "_Node"] = field(default_factory=dict)
    episodes: set[HasEnded] = field(default_factory=set)  # those with a turn that ends here


class PrefixCache:
    """`is_long` chooses one of two trees, because longrope gives the same tokens other keys."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.tokens = 0
        self.has_evicted = False
        self._roots: dict[bool, dict[int, _Node]] = {False: {}, True: {}}
        self._by_age: OrderedDict[_Node, None] = OrderedDict()  # a node always comes before its parent

    def find(self, ids: list[int], is_long: bool) -> list[Tensor]:
        """The entries of the longest known prefix, in pieces. They now count as the newest."""
        path = self._walk(ids, is_long)
        self._renew([node for node, _ in path])
        return [node.entries_TW[:shared] for node, shared in path]

    def add(
        self, ids: list[int], is_long: bool, read: Callable[[int, int], Tensor], episode: HasEnded, limit: int
    ) -> None:
        """`read(start, end)` gives the entries of the part that is new. At most `limit` tokens stay."""
        ids = ids[:limit]
        if not ids:
            return
        walked = self._walk(ids, is_long)
        path = [node if shared == len(node.ids) else self._split(node, shared) for node, shared in walked]
        known = sum(shared for _, shared in walked)
        self._renew(path)
        self.shrink(limit - len(ids) + known)
        if known < len(ids):
            siblings = path[-1].children if path else self._roots[is_long]
            siblings[ids[known]] = leaf = _Node(ids[known:], read(known, len(ids)), siblings)
            self.tokens += len(leaf.ids)
            self._renew(path := [*path, leaf])
        path[-1].episodes = {episode} | {has_ended for has_ended in path[-1].episodes if not has_ended()}

    def shrink(self, limit: int) -> None:
        while self.tokens > limit:
            self._drop(next(iter(self._by_age)))
            self.has_evicted = True

    def drop_ended(self) -> None:
        """Free what only episodes that have ended could have used."""
        for node in list(self._by_age):
            if not node.children and all(has_ended() for has_ended in node.episodes):
                self._drop(node)

    def _walk(self, ids: list[int], is_long: bool) -> list[tuple[_Node, int]]:
        """The nodes along these ids, and how many tokens of each match. Only the last may match in part."""
        path, children, start = [], self._roots[is_long], 0
        while start < len(ids) and (node := children.get(ids[start])):
            part = ids[start : start + len(node.ids)]
            shared = len(part) if part == node.ids else shared_length(part, node.ids)
            path.append((node, shared))
            if shared < len(node.ids):
                break
            children, start = node.children, start + shared
        return path

    def _split(self, node: _Node, length: int) -> _Node:
        """Both parts are copies, or dropping one would free no memory."""
        parent = _Node(node.ids[:length], node.entries_TW[:length].clone(), node.siblings)
        node.ids, node.entries_TW = node.ids[length:], node.entries_TW[length:].clone()
        parent.siblings[parent.ids[0]] = parent
        node.siblings = parent.children
        node.siblings[node.ids[0]] = node
        return parent

    def _renew(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._by_age[node] = None
            self._by_age.move_to_end(node)

    def _drop(self, leaf: _Node) -> None:
        del self._by_age[leaf], leaf.siblings[leaf.ids[0]]
        self.tokens -= len(leaf.ids)


class _State(NamedTuple):
    tensors: list[Tensor]
    tokens: int  # whose keys and values take as much memory


class StatePrefixCache(PrefixCache):
    """For a model with a recurrent state, which can go on only from a token at which that was kept."""

    def clear(self) -> None:
        super().clear()
        self._states: dict[_Node, _State] = {}  # after each node's last token, oldest first

    def find_state(self, ids: list[int], is_long: bool) -> tuple[list[Tensor], list[Tensor] | None]:
        """As `find`, for the longest prefix that has a state, and that state."""
        path = [node for node, shared in self._walk(ids, is_long) if shared == len(node.ids)]
        while path and path[-1] not in self._states:
            path.pop()
        self._renew(path)
        return [node.entries_TW for node in path], self._states[path[-1]].tensors if path else None

    def add_state(self, ids: list[int], is_long: bool, read: Callable[[], list[Tensor]], tokens: int) -> None:
        """`add` must have just kept all of these ids, and left room for `tokens` more."""
        node, _ = self._walk(ids, is_long)[-1]
        if node not in self._states:
            self._states[node] = _State(read(), tokens)
            self.tokens += tokens

    def shrink(self, limit: int) -> None:
        """States that a later turn has gone on from are given up first: only a new branch could use them."""
        continued = (node for node in list(self._states) if node.children)
        while self.tokens > limit:
            node = next(continued, None) or next(iter(self._by_age))
            (self._drop_state if node in self._states else self._drop)(node)
            self.has_evicted = True

    def drop_ended(self) -> None:
        for node in list(self._by_age):
            if node in self._states and all(has_ended() for has_ended in node.episodes):
                self._drop_state(node)
            if not node.children and node not in self._states:
                self._drop(node)

    def _drop_state(self, node: _Node) -> None:
        self.tokens -= self._states.pop(node).tokens

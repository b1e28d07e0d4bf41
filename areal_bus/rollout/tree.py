"""An episode's tokens, as a tree that only grows."""

from dataclasses import dataclass, field
from itertools import accumulate, chain

from areal_bus.config.rollout import NUCLEUS_SIZES
from areal_bus.engines.protocol import Completion
from areal_bus.images import Image, image_spans, images_in
from areal_bus.records import NOT_SAMPLED, ROUTING, Answer, Branch, pack_ids

_CHUNK = 64  # ids that are compared at once


@dataclass
class _Path:
    parent: int
    ids: list[int]  # all of them, from the start of the prompt
    shared: int  # with its parent. For the first path, the length of the prompt.
    logprobs: list[float] = field(default_factory=list)  # of its own tokens, as are the next two
    versions: list[int] = field(default_factory=list)
    nucleus_sizes: list[int] = field(default_factory=list)  # up to the last token that has one
    routing: list[int] = field(default_factory=list)  # likewise
    routes: list[bytes] = field(default_factory=list)  # of each turn


class EpisodeTree:
    """A context shares what it can with the paths that exist. Sampled tokens are always new.

    Adding `P` with the reply `a`, then `P a T` with `b`, then `P S` with `c` gives `P a T b` and `P S c`.
    """

    def __init__(self) -> None:
        self._paths: list[_Path] = []
        self.tokens = 0  # that its answer would store
        self.has_sampled = False

    @property
    def branches(self) -> int:
        return max(len(self._paths) - 1, 0)

    def shared_tokens(self, context: list[int]) -> int:
        """How much of the context the tree has already."""
        return self._closest(context)[1] if self._paths else 0

    def add(self, context: list[int], completion: Completion, prompt_tokens: int) -> list[int]:
        """Returns the ids of the path, which may grow. `prompt_tokens` counts only for the first path."""
        if not self._paths:
            self._paths.append(_Path(0, context[:prompt_tokens], prompt_tokens))
        index, shared = self._closest(context)
        path, given = self._paths[index], context[shared:]
        if shared < len(path.ids) and (given or completion.ids):
            self._paths.append(path := _Path(index, context[:shared], shared))
        if completion.nucleus_sizes:
            path.nucleus_sizes = _padded(path.nucleus_sizes, len(path.versions) + len(given))
            path.nucleus_sizes += completion.nucleus_sizes
        if completion.routing:
            path.routing = _padded(path.routing, len(path.versions) + len(given)) + completion.routing
            path.routes.append(completion.routes)
        path.ids += given + completion.ids
        path.logprobs += [0.0] * len(given) + completion.logprobs
        path.versions += [NOT_SAMPLED] * len(given) + completion.versions
        self.tokens += len(given) + len(completion.ids)
        self.has_sampled |= bool(completion.ids)
        return path.ids

    def answer(self, reward: float | None, truncated: bool, error: str | None) -> Answer:
        """It holds its own prompt, unless it has no token at all."""
        paths = self._paths
        ids = list(chain.from_iterable(path.ids[path.shared :] for path in paths))
        logprobs = list(chain.from_iterable(path.logprobs for path in paths))
        versions = list(chain.from_iterable(path.versions for path in paths))
        starts = accumulate(len(path.versions) for path in paths)
        branches = [
            Branch(parent=path.parent, shared=path.shared, start=start)
            for path, start in zip(paths[1:], starts, strict=False)
        ]
        prompt = paths[0].ids[: paths[0].shared] if paths else []
        answer = Answer.of(ids, logprobs, versions, reward, truncated=truncated, error=error)
        if any(path.nucleus_sizes for path in paths):
            sizes = chain.from_iterable(_padded(path.nucleus_sizes, len(path.versions)) for path in paths)
            answer = answer.with_array(NUCLEUS_SIZES, list(sizes))
        if any(path.routing for path in paths):
            routing = chain.from_iterable(_padded(path.routing, len(path.versions)) for path in paths)
            routes = b"".join(turn for path in paths for turn in path.routes)
            answer = answer.with_array(ROUTING, list(routing)).model_copy(update={"raw_routes": routes})
        images = {"prompt_images": image_spans(prompt), "images": image_spans(ids)}
        return answer.model_copy(update={"branches": branches, "raw_prompt_ids": pack_ids(prompt), **images})

    def images(self) -> set[Image]:
        """Those that its answer refers to."""
        own = (path.ids[path.shared if index else 0 :] for index, path in enumerate(self._paths))
        return set(images_in(chain.from_iterable(own)))

    def _closest(self, context: list[int]) -> tuple[int, int]:
        """The path that shares most, and how much. Of equals, one that ends there, or else the earliest."""
        shared = [_shared_length(self._paths[0].ids, context, 0)]
        for path in self._paths[1:]:  # only its own tokens are read, or long episodes would hold up the loop
            if (with_parent := shared[path.parent]) < path.shared:
                shared.append(with_parent)
            else:
                shared.append(_shared_length(path.ids, context, path.shared))
        index = max(range(len(shared)), key=lambda n: (shared[n], shared[n] == len(self._paths[n].ids)))
        return index, shared[index]


def _padded(sizes: list[int], length: int) -> list[int]:
    return sizes + [0] * (length - len(sizes))


def _shared_length(path: list[int], context: list[int], known: int) -> int:
    """They are known to share their first `known` ids."""
    end = min(len(path), len(context))
    while known + _CHUNK <= end and path[known : known + _CHUNK] == context[known : known + _CHUNK]:
        known += _CHUNK
    while known < end and path[known] == context[known]:
        known += 1
    return known

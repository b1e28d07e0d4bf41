"""What a generator needs from an engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self, runtime_checkable

from areal_bus.errors import RunFailed, UserError
from areal_bus.images import images_in


class NotFinite(RunFailed):
    """The weights of `version` gave logprobs that are not finite. `generate` and `score` raise it."""

    def __init__(self, version: int) -> None:
        super().__init__(version)
        self.version = version

    def __str__(self) -> str:
        return f"the weights of version {self.version} give logprobs that are not finite."


def checked_scores(logprobs: list[float], version: int) -> list[float]:
    """A token that was not sampled may be one that the model masks, so minus infinity is a proper score."""
    if not all(logprob < math.inf for logprob in logprobs):
        raise NotFinite(version)
    return logprobs


@dataclass(frozen=True)
class ModelInput:
    """What the model reads: token ids, and the hash of each image that their placeholders stand for.

    Those placeholders are `ImageToken`s, which hold the images themselves.
    """

    ids: Sequence[int]
    media: tuple[str, ...] = ()

    @classmethod
    def of(cls, ids: Sequence[int]) -> Self:
        return cls(ids, tuple(image.digest for image in images_in(ids)))

    def ids_with_images(self) -> list[int]:
        if self.media != self.of(self.ids).media:
            raise UserError("the prompt's media are not the images that its ids hold. Use ModelInput.of.")
        return list(self.ids)

    def text_ids(self) -> list[int]:
        """For an engine that reads only text, and must not drop an image in silence."""
        if self.media:
            raise UserError("this engine reads only text, but the prompt has images.")
        return list(self.ids)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0
    top_p: float = 1.0
    # Asked after each token, on any thread, with the ids sampled so far. True makes that token the last.
    should_stop: Callable[[Sequence[int]], bool] | None = None
    # Asked later, on any thread. True says that no call will extend this one, so its cache can be freed.
    episode_has_ended: Callable[[], bool] = bool
    counts_nucleus: bool = False  # whether to fill `Completion.nucleus_sizes`
    records_routing: bool = False  # whether to fill `Completion.routing` and `routes`: see routing.py
    stop_strings: tuple[str, ...] = ()  # what `should_stop` looks for, so that another process can rebuild it
    # Given the completion that the engine fills as it goes. A token is whole once it has its version.
    on_start: "Callable[[Completion], object] | None" = None


@dataclass
class Completion:
    """The tokens that one `generate` call sampled, the stop token included.

    An `Answer` is a whole graded attempt, which may join several completions and the text between them.
    """

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    nucleus_sizes: list[int] = field(default_factory=list)  # how many tokens top-p left to draw each from
    routing: list[int] = field(default_factory=list)  # a fingerprint of each one's experts
    routes: bytes = b""  # those experts, from the second token on, if the trainer replays them


class Engine(Protocol):
    version: int
    sampled_tokens: int  # must keep rising while it is busy, or the generator is taken to be stuck

    @property
    def busy(self) -> bool:
        """Whether any `generate` call is unfinished."""

    async def run(self) -> NoReturn:
        """The other methods work only while this runs. Raises if the engine dies. Cancel it to shut down."""

    async def generate(self, prompt: ModelInput, sampling: Sampling) -> Completion:
        """Sample at least one token, with logprobs after temperature and top-p. Cancelling ends the call."""

    async def score(self, prompt: ModelInput, ids: list[int]) -> list[float]:
        """The logprob of each of `ids` after the prompt, at temperature 1. `ids` must not be empty."""

    async def swap(self, weights: Path, version: int) -> None:
        """Pause, load the folder and go on. Caches are dropped unless `generator.swap` is keep_cache.

        The folder may be a peft adapter for the engine's first model. Raises if it lacks a tensor.
        """


@runtime_checkable
class Overwritable(Protocol):
    """An engine with this method gets a stricter start-up check of its swap: see swap_check.py."""

    async def overwrite_weights(self, value: float) -> None:
        """Set every weight to `value`, which may be NaN, without the code that `swap` uses."""


@runtime_checkable
class Adaptable(Protocol):
    """An engine with this attribute has the swap of an adapter checked too: see adapter_check.py."""

    adapted_layers: dict[str, Any]  # by name; empty unless the run's versions are adapters


@runtime_checkable
class Merging(Protocol):
    """An engine that has adapter kernels of its own, and can merge an adapter into the weights instead."""

    merges_adapters: bool

    async def load_first_adapter(self) -> None:
        """Call it before anything else."""

"""The vocabulary. Read this first.

A *task* is one row of a data set. An *answer* is one attempt at it, and a *group* is all the answers to
one task. An answer is a tree of tokens, and a *path* is one sequence in it, from its root to a leaf.
A *batch* of groups makes one *step*, and step s turns *version* s-1 of the weights into version s.
A token's *lag* is s-1 minus the version that sampled it. Work is handed out under a *lease*. The
trainer is a *team* of processes, its *ranks*, and each new team is the next *incarnation*, counted from 1.
"""

import math
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, model_validator

Role = Literal["controller", "generator", "reward", "trainer", "teacher"]
State = Literal["running", "stopping", "stopped", "finished", "failed", "crashed"]
Fate = Literal[
    "trained",
    "overdue",
    "expired",
    "killed_workers",
    "prompt_too_long",
    "response_too_long",
    "prompt_refused",
    "grading_failed",
    "masked",
    "no_signal",
]
# What a worker's time goes to. Of several at once, the earliest here counts.
Activity = Literal[
    "loading",
    "swapping",
    "evaluating",
    "generating",
    "fetching",
    "grading",
    "scoring",
    "training",
    "saving",
    "awaiting_rewards",
    "awaiting_teacher",
    "idle",
]
Bottleneck = Literal[
    "generator", "reward", "trainer", "teacher", "evaluation", "weights", "staleness", "none"
]

NOT_SAMPLED = -1  # the version of a token that the model did not write
BYTES_PER_TOKEN = 12
INT32 = np.dtype("<i4")
FLOAT32 = np.dtype("<f4")
Precision = Literal["auto", "float32", "bfloat16"]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]  # of an image: see images.py
JsonObject = dict[str, Any]
Logged = dict[str, bool | FiniteFloat | str]  # what rewards report beside their scores, by REWARD/NAME
ROUTING = "routing_fingerprints"  # a per-token array: see models/routes.py. 0 is no record.
REASON = "reason"  # the NAME under which a reward says why it gave its score


class Record(BaseModel):
    """Immutable, and validated whenever it is read from a socket or a file."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class Task(Record):
    row: int  # counted from 0 over the data set's rows
    prompt_json: str  # chat messages, or text that needs no template
    columns_json: str  # JSON, because rows hold values that msgpack cannot, such as huge integers
    source: str = Field(default="", exclude_if=operator.not_)  # its name in a mix
    ungraded: bool = Field(default=False, exclude_if=operator.not_)  # it has no reference, and needs none
    images: list[Digest] = Field(default_factory=list, exclude_if=operator.not_)  # that its text marks


class Progress(Record):
    """How far the run had come when a group was started."""

    step: int  # steps finished, which is the version of the weights
    steps: int
    epoch: float


class Branch(Record):
    """A path after the first. It is the first `shared` tokens of path `parent`, and then its own."""

    parent: NonNegativeInt
    shared: NonNegativeInt  # counted from the start of the prompt
    start: NonNegativeInt  # of its own tokens, in the answer's arrays. They end where the next branch starts.


class ImageSpan(Record):
    """Where an image lies in some ids. From `start` up to `end`, each id that is `token` stands for it."""

    digest: Digest
    token: NonNegativeInt
    start: NonNegativeInt
    end: NonNegativeInt

    def moved(self, by: int) -> Self:
        return self.model_copy(update={"start": self.start + by, "end": self.end + by})


class TokenPath(NamedTuple):
    """A whole sequence of an answer's tree, from the start of its prompt."""

    ids: NDArray[np.int32]
    own: slice  # its last tokens, which no earlier path holds, as a part of the answer's arrays
    images: Sequence[ImageSpan] = ()  # in `ids`

    @property
    def shared(self) -> int:
        """How many tokens come before its own."""
        return int(self.ids.size - (self.own.stop - self.own.start))


class Answer(Record):
    """Each token's id, its logprob under the distribution it was drawn from, and its version.

    The arrays hold each token after the prompt once: the first path's, and then each branch's own. The paths
    `P a T b` and `P S c` are stored as `a T b S c`, with one branch that shares P and starts at S.
    """

    raw_ids: bytes
    raw_logprobs: bytes
    raw_versions: bytes
    truncated: bool
    reward: FiniteFloat | None  # None when grading failed, which is not the same as a wrong answer
    error: str | None = None  # with no reward and no error, it was masked for being truncated
    ungraded: bool = Field(default=False, exclude_if=operator.not_)  # no reward applies, so its 0 is no score
    parts: dict[str, FiniteFloat] = Field(default_factory=dict)  # each reward's score, if there are several
    accuracy: FiniteFloat | None = Field(default=None, exclude_if=lambda value: value is None)
    logged: Logged = Field(default_factory=dict, exclude_if=operator.not_)
    raw_arrays: dict[str, bytes] = Field(default_factory=dict, exclude_if=operator.not_)  # see `with_array`
    branches: list[Branch] = Field(default_factory=list, exclude_if=operator.not_)
    raw_prompt_ids: bytes = Field(default=b"", exclude_if=operator.not_)  # if they are not its group's
    prompt_images: list[ImageSpan] = Field(default_factory=list, exclude_if=operator.not_)  # in those ids
    images: list[ImageSpan] = Field(default_factory=list, exclude_if=operator.not_)  # in its own ids
    raw_routes: bytes = Field(default=b"", exclude_if=operator.not_)  # the experts of each of `routed_tokens`

    @classmethod
    def of(
        cls,
        ids: Sequence[int],
        logprobs: Sequence[float],
        versions: Sequence[int],
        reward: float | None,
        *,
        truncated: bool = False,
        error: str | None = None,
        parts: dict[str, float] | None = None,
    ) -> Self:
        return cls(
            raw_ids=pack_ids(ids),
            raw_logprobs=np.asarray(logprobs, FLOAT32).tobytes(),
            raw_versions=pack_ids(versions),
            truncated=truncated,
            reward=reward,
            error=error,
            parts=parts or {},
        )

    @model_validator(mode="after")
    def _one_of_each_per_token(self) -> Self:
        size, arrays = len(self.raw_ids), (self.raw_logprobs, self.raw_versions, *self.raw_arrays.values())
        if size % INT32.itemsize or any(len(array) != size for array in arrays):
            raise ValueError("the ids and the per-token arrays differ in length")
        if self.raw_routes and (not self.routed_tokens or len(self.raw_routes) % self.routed_tokens):
            raise ValueError("the routes do not match their fingerprints")
        if self.branches and any(own.start >= own.stop for own in self._own_parts):
            raise ValueError("a path has no token of its own")
        if any(branch.parent > index for index, branch in enumerate(self.branches)):
            raise ValueError("a branch comes before its parent")
        return self

    @property
    def _own_parts(self) -> list[slice]:
        starts = [0, *(branch.start for branch in self.branches), len(self.raw_ids) // INT32.itemsize]
        return [slice(start, end) for start, end in pairwise(starts)]

    def paths(
        self, prompt_ids: NDArray[np.int32], prompt_images: Sequence[ImageSpan] = ()
    ) -> list[TokenPath]:
        """The arguments are those of `Group.prompt_of` and `Group.prompt_images_of`."""
        paths: list[TokenPath] = []
        for branch, own in zip([None, *self.branches], self._own_parts, strict=True):
            before = paths[branch.parent].ids[: branch.shared] if branch else prompt_ids
            earlier = paths[branch.parent].images if branch else prompt_images
            images = [span for span in earlier if span.end <= before.size] + [
                span.moved(before.size - own.start)
                for span in self.images
                if own.start <= span.start < own.stop
            ]
            paths.append(TokenPath(np.concatenate([before, self.ids[own]]), own, tuple(images)))
        return paths

    def length(self, prompt_tokens: int) -> int:
        """The tokens by which its longest path exceeds the prompt. `rollout.max_new_tokens` limits this."""
        before = [0, *(branch.shared - prompt_tokens for branch in self.branches)]
        return max(
            int(size + own.stop - own.start) for size, own in zip(before, self._own_parts, strict=True)
        )

    def with_array(self, name: str, values: Sequence[float]) -> Self:
        """A copy with one more number for each token, which is stored with it and reaches the trainer."""
        if name in self.arrays:
            raise ValueError(f"the answer already has an array called {name}")
        raw_arrays = self.raw_arrays | {name: np.asarray(values, FLOAT32).tobytes()}
        return self.model_validate(dict(self) | {"raw_arrays": raw_arrays})

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        """Every per-token array, by name."""
        added = {name: np.frombuffer(raw, FLOAT32) for name, raw in self.raw_arrays.items()}
        return added | {"logprobs": self.logprobs, "versions": self.versions}

    @property
    def ids(self) -> NDArray[np.int32]:
        return np.frombuffer(self.raw_ids, INT32)

    @property
    def logprobs(self) -> NDArray[np.float32]:
        return np.frombuffer(self.raw_logprobs, FLOAT32)

    @property
    def versions(self) -> NDArray[np.int32]:
        return np.frombuffer(self.raw_versions, INT32)

    @property
    def routed_tokens(self) -> int:
        """How many have a record of the experts that were chosen for them."""
        return int(np.count_nonzero(np.frombuffer(self.raw_arrays.get(ROUTING, b""), FLOAT32)))

    @property
    def sampled_versions(self) -> NDArray[np.int32]:
        sampled = self.versions != NOT_SAMPLED
        return self.versions if sampled.all() else self.versions[sampled]

    @property
    def score(self) -> float | None:
        """What an evaluation counts: the accuracy if a reward gave one, or else the first reward."""
        if self.reward is None or self.ungraded:
            return None
        return next(iter(self.parts.values()), self.reward) if self.accuracy is None else self.accuracy

    @property
    def figures(self) -> dict[str, float]:
        """Each reward's score, and every number that a reward or the workflow gave beside its own."""
        named = self.parts | self.logged
        return {name: float(value) for name, value in named.items() if not isinstance(value, str)}

    @property
    def reason(self) -> str | None:
        return reason_in(self.logged)

    @property
    def trainable(self) -> bool:
        return self.reward is not None and self.sampled_versions.size > 0


class Group(Record):
    raw_prompt_ids: bytes = b""
    answers: list[Answer] = Field(default_factory=list)
    source: str = Field(default="", exclude_if=operator.not_)  # its task's
    prompt_images: list[ImageSpan] = Field(default_factory=list, exclude_if=operator.not_)

    @property
    def prompt_ids(self) -> NDArray[np.int32]:
        return np.frombuffer(self.raw_prompt_ids, INT32)

    def prompt_of(self, answer: Answer) -> NDArray[np.int32]:
        """An agent writes its own prompts, which may differ from one answer to the next."""
        return np.frombuffer(answer.raw_prompt_ids or self.raw_prompt_ids, INT32)

    def prompt_images_of(self, answer: Answer) -> list[ImageSpan]:
        return answer.prompt_images if answer.raw_prompt_ids else self.prompt_images

    @property
    def image_digests(self) -> set[str]:
        own = (span for answer in self.answers for span in (*answer.prompt_images, *answer.images))
        return {span.digest for span in (*self.prompt_images, *own)}

    @property
    def rewards(self) -> list[float]:
        return [answer.reward for answer in self.answers if answer.reward is not None and answer.trainable]

    @property
    def oldest_version(self) -> int:
        return min(int(answer.sampled_versions.min()) for answer in self.answers if answer.trainable)


class Rollout(Record):
    """A group as it is stored, with where it came from and what became of it."""

    lease: str
    row: int
    epoch: int
    fate: Fate
    group: Group


def reason_in(logged: Logged) -> str | None:
    """Why an answer got its reward. Of several reasons, each starts a line with the name of its reward."""
    reasons = {
        name.removesuffix(f"/{REASON}"): text
        for name, text in logged.items()
        if name.endswith(f"/{REASON}") and isinstance(text, str) and text
    }
    if len(reasons) > 1:
        return "\n".join(f"{name}: {text}" for name, text in reasons.items())
    return next(iter(reasons.values()), None)


def group_name(lease: str) -> str:
    """A group's lease without its attempt: `g12.0` and `g12.1` are both `g12`."""
    return lease.rpartition(".")[0]


def pack_ids(ids: Sequence[int]) -> bytes:
    return np.asarray(ids, INT32).tobytes()


def all_equal(rewards: Sequence[float]) -> bool:
    """Compared directly: the deviation of equal rewards is rounding noise, which dividing would blow up."""
    return math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)

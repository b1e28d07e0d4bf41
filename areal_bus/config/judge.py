"""The settings of the two rewards that ask another model: `judge` and `classifier`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from areal_bus.config.base import Arguments, Count, Section, Text, Whole
from areal_bus.errors import UserError
from areal_bus.store.text import open_text

_OUR_ARGUMENTS = ("model", "messages", "stream", "n", "response_format")
_WHERE_THE_KEY_GOES = "Put the key in an environment variable, and name that in reward.judge.api_key_env"
_LONGEST_RUBRIC = 1 << 20  # characters
_SECRET_ARGUMENT = re.compile(r"api[_-]?key|authorization|(extra_|default_)?headers", re.IGNORECASE)


class JudgeConfig(Section):
    url: Text | None = None
    """The base address of an OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    model: Text | None = None
    """The name by which that server knows the judge."""
    api_key_env: Text | None = None
    """The name of the environment variable that holds the server's key. `null` sends no key."""
    rubric: Text | Annotated[dict[Literal["file"], Text], Field(min_length=1)] | None = None
    """What the judge is to look for, and what the scores mean: text, or `{file: PATH}`."""
    scale: tuple[float, float] = (0.0, 10.0)
    """The lowest and the highest score that the judge may give. They become rewards of 0 and 1."""
    request: Arguments = Field(default_factory=dict)
    """More fields for each request, such as `{temperature: 0, max_tokens: 1024}`."""
    timeout_s: PositiveFloat = 300.0
    """Seconds that the judge has for one answer, with its retries. It is not held to `reward.timeout_s`."""
    retries: Whole = 8
    """How often a request is repeated when the server is busy, fails or cannot be reached."""
    reads_reasoning: bool = False
    """Whether the judge is also shown an answer's `<think>` block."""

    @model_validator(mode="after")
    def _refuse_mistakes(self) -> Self:
        # Not a ValueError, whose report would quote the section, and with it a key in the wrong place.
        if mistake := next(self._mistakes(), None):
            raise UserError(f"reward.judge.{mistake}.")
        return self

    def _mistakes(self) -> Iterator[str]:
        if self.url and (problem := _address_problem(self.url)):
            yield f"url {problem}"
        if self.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", self.api_key_env):
            yield "api_key_env should be a variable's name, such as JUDGE_API_KEY, and not the key itself"
        if isinstance(self.rubric, str) and re.fullmatch(r"\S+\.(md|txt)|[.~]*/\S+", self.rubric):
            yield f"rubric looks like a file's name. Set reward.judge.rubric.file={self.rubric}"
        if not 0 < self.scale[1] - self.scale[0] < 1e15:
            yield "scale should be the lowest score and then a higher one, such as [1, 5]"
        for name in self.request:
            if name in _OUR_ARGUMENTS:
                yield f"request cannot set {name}, because the judge reward decides it"
            if _SECRET_ARGUMENT.fullmatch(name):
                yield f"request is the body of a request, so it cannot hold {name}. {_WHERE_THE_KEY_GOES}"


def _address_problem(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        return "should be an address such as http://localhost:8000/v1"
    if "@" in parts.netloc or parts.fragment or not re.fullmatch(r"(api-version=[\w.-]+)?", parts.query):
        return (
            "is stored with the run, so it cannot hold a user, a password or a query other than api-version. "
            + _WHERE_THE_KEY_GOES
        )
    return None


def _require_a_device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda:\d{1,3}", name):
        raise ValueError("should be cpu, or a GPU such as cuda:0")
    return name


class ClassifierConfig(Section):
    model: Text | None = None
    """A sequence classifier or reward model: a Hugging Face hub name or a folder."""
    revision: Text | None = None
    """The hub model's branch, tag or commit. `null` takes the default branch."""
    label: Text | None = None
    """The label whose probability is the reward. `null` takes the logit of a model that has only one."""
    reads: Literal["prompt_and_response", "response"] = "prompt_and_response"
    """What the model is given: `prompt_and_response`, or the `response` alone."""
    reads_reasoning: bool = False
    """Whether it is also given an answer's `<think>` block."""
    device: Annotated[str, AfterValidator(_require_a_device)] = "cpu"
    """Where each grader process keeps its copy of the model: `cpu`, or `cuda:N` as nvidia-smi counts."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision that it computes in: `float32` or `bfloat16`."""
    max_tokens: Count | None = None
    """The most tokens that it is given. `null` is as many as the model holds."""
    too_long: Literal["error", "keep_start", "keep_end"] = "error"
    """A longer input is a grading `error`, or is cut and counted: `keep_start` or `keep_end`."""


def make_portable(reward: dict[str, Any]) -> None:
    """Change a `reward` section so that it means the same in any folder.

    A rubric's file is read into it. So the run stores its rubric, and no worker can read another.
    """
    judge, classifier = reward.get("judge") or {}, reward.get("classifier") or {}
    if isinstance(judge.get("rubric"), dict):
        judge["rubric"] = _read_rubric(judge["rubric"]["file"])
    if (model := classifier.get("model")) and os.path.exists(folder := os.path.expanduser(model)):  # noqa: PTH110, PTH111
        classifier["model"] = str(Path(folder).resolve())


def _read_rubric(name: str) -> str:
    try:
        with open_text(Path(os.path.expanduser(name))) as file:  # noqa: PTH111
            text = file.read(_LONGEST_RUBRIC + 1)
    except UserError as error:
        raise UserError(f"reward.judge.rubric: cannot read {error}") from None
    except ValueError as error:  # a name that no file can have
        raise UserError(f"reward.judge.rubric: cannot read {name!r}: {error}.") from None
    if len(text) > _LONGEST_RUBRIC:
        raise UserError(f"reward.judge.rubric: {name} is over the limit of {_LONGEST_RUBRIC} characters.")
    if not text.strip():
        raise UserError(f"reward.judge.rubric: {name} is empty.")
    return text.strip()

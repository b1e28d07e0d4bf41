"""The settings of the two rewards that ask another model: `judge` and `classifier`."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from areal_bus.config.base import Arguments, Count, Section, Text, Whole

_OUR_ARGUMENTS = ("model", "messages", "stream", "n")
_SECRET_ARGUMENT = re.compile(r"api[_-]?key|authorization|(extra_|default_)?headers", re.IGNORECASE)


class JudgeConfig(Section):
    url: Text | None = None
    """The base address of an OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    model: Text | None = None
    """The name by which that server knows the judge."""
    api_key_env: Text | None = None
    """The name of the environment variable that holds the server's key. `null` sends no key."""
    rubric: Text | None = None
    """What the judge is to look for, and what each score means."""
    rubric_file: Text | None = None
    """A text file that holds the rubric, in place of `reward.judge.rubric`."""
    scale: tuple[float, float] = (0.0, 10.0)
    """The lowest and the highest score that the judge may give. They become rewards of 0 and 1."""
    request: Arguments = Field(default_factory=dict)
    """More fields for each request, such as `{temperature: 0, max_tokens: 1024}`."""
    timeout_s: PositiveFloat = 300.0
    """Seconds that the judge has for one answer, with all retries. They are added to `reward.timeout_s`."""
    retries: Whole = 8
    """How often a request is repeated when the server is busy, fails or cannot be reached."""

    @model_validator(mode="after")
    def _refuse_mistakes(self) -> Self:
        """No message here repeats a value, which may be a key in the wrong place."""
        if self.url and (problem := _address_problem(self.url)):
            raise ValueError(f"reward.judge.url {problem}")
        if self.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", self.api_key_env):
            raise ValueError(
                "reward.judge.api_key_env should be a variable's name, such as JUDGE_API_KEY, and not the key"
            )
        if self.rubric and self.rubric_file:
            raise ValueError("give reward.judge.rubric or reward.judge.rubric_file, not both")
        if not 0 < self.scale[1] - self.scale[0] < 1e15:
            raise ValueError("reward.judge.scale should be the lowest score and then a higher one, as [1, 5]")
        for name in self.request:
            if name in _OUR_ARGUMENTS:
                raise ValueError(f"reward.judge.request cannot set {name}, which the judge reward decides")
            if _SECRET_ARGUMENT.fullmatch(name):
                raise ValueError(
                    f"reward.judge.request cannot hold {name}: it is the request's body, and is stored with "
                    "the run. Name the key's variable in reward.judge.api_key_env"
                )
        return self


def _address_problem(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        return "should be an address such as http://localhost:8000/v1"
    if "@" in url or parts.fragment or not re.fullmatch(r"(api-version=[\w.-]+)?", parts.query):
        return (
            "is stored with the run, so it cannot hold a user, a password or a query other than api-version. "
            "Name the key's variable in reward.judge.api_key_env"
        )
    return None


def _require_a_device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name):
        raise ValueError("should be cpu, cuda or cuda:N")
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
    device: Annotated[str, AfterValidator(_require_a_device)] = "cpu"
    """Where each grader process keeps its copy of the model: `cpu`, or a GPU such as `cuda:1`."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision that it computes in: `float32` or `bfloat16`."""
    max_tokens: Count | None = None
    """The most tokens that it is given. `null` is as many as the model holds."""
    too_long: Literal["error", "keep_start", "keep_end"] = "error"
    """A longer input is a grading `error`, or is cut and counted: `keep_start` or `keep_end`."""


def given(section: Section) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    return section.model_dump(mode="json", exclude_defaults=True)

"""The settings for the frozen model that a run distils."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from areal_bus import extensions
from areal_bus.config.base import Arguments, Count, Proportion, Section, Text, one_of

TEACHER_LOGPROBS = "teacher_logprobs"  # the name of the per-token array that it adds to each answer


class TeacherConfig(Section):
    model: Text | None = None
    """The model to distil: a Hugging Face hub name or a folder. It must have the student's tokenizer."""
    revision: Text | None = None
    """The hub teacher's branch, tag or commit. `null` takes the default branch. A run stays on its commit."""
    engine: Annotated[str, one_of("auto", *extensions.names("engine"))] = "auto"
    """The teacher's engine. `auto` uses `vllm` on a GPU if it is installed, and `torch` otherwise."""
    workers: Count = 1
    """Teacher processes to start."""
    tensor_parallel: Count = 1
    """GPUs that each teacher spreads its model over. More than one needs vLLM."""
    gpu_memory: Proportion | None = None
    """The share of a GPU's free memory that the teacher's vLLM takes. `null` is 0.8, or 0.5 on a GPU that it
    shares with the trainer."""
    vllm: Arguments = Field(default_factory=dict)
    """More arguments for the teacher's vLLM, such as `{enforce_eager: true}`."""

    @property
    def processes(self) -> int:
        return self.workers if self.model else 0

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if not self.model and (given := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"teacher.{min(given)} would have no effect: it needs teacher.model")
        if self.tensor_parallel > 1 and self.engine == "torch":
            raise ValueError("teacher.tensor_parallel needs teacher.engine=vllm")
        return self

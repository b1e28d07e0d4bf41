"""The settings for the frozen model that a run distils."""

from areal_bus.config.base import Section, Text

TEACHER_LOGPROBS = "teacher_logprobs"  # the name of the per-token array that it adds to each answer


class TeacherConfig(Section):
    model: Text | None = None
    """The model to distil: a Hugging Face hub name or a folder. It must have the student's tokenizer."""

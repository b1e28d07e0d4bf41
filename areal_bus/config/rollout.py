"""The settings for how an episode runs."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, model_validator

from areal_bus.config.base import Count, Section, Text


class RolloutConfig(Section):
    group_size: Count = 8
    """Answers to sample for each task. Together they make a group."""
    max_new_tokens: Count = 512
    """The most tokens in an answer, counting all of its turns and the feedback between them. Where an answer
    branches, this limits each of its paths."""
    max_prompt_tokens: Count = 1024
    """The most tokens in a prompt. Tasks with longer prompts are skipped, and counted."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The sampling temperature. The trainer uses it too, when it computes log-probabilities."""
    workflow: Text = "single_turn"
    """How an episode runs: `single_turn`, `retry`, `python_tool`, or your `FILE.py:NAME` or `module:NAME`."""
    max_turns: Count = 3
    """The most turns that the model gets in the `retry` and `python_tool` workflows."""
    max_turn_tokens: Count | None = None
    """The most tokens in one turn. `null` lets a turn use all that is left of `rollout.max_new_tokens`."""
    stop: list[Text] = Field(default_factory=list)
    """Strings at which a turn of the model ends. They are trained on, but left out of the turn's text."""
    untrained_models: list[Text] = Field(default_factory=list)
    """Requests that name one of these models, such as `*haiku*`, are answered but not trained on."""
    episode_timeout_s: PositiveFloat = 1800.0
    """An episode that makes no progress for this many seconds costs that answer. Waiting for the engine, a
    swap, a grader or the controller does not count."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_truncated_sampling(cls, given: Any) -> Any:
        if isinstance(given, dict) and (keys := given.keys() & {"top_p", "top_k", "min_p"}):
            raise ValueError(
                f"rollout.{min(keys)} is refused: the trainer scores tokens under the whole distribution, "
                "so truncated sampling would bias every ratio. Lower rollout.temperature, or set eval.top_p"
            )
        return given

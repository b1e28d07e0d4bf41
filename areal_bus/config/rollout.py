"""The settings for how an episode runs."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from areal_bus.config.base import Count, Proportion, Section, Text
from areal_bus.config.command import as_words, require_a_program, script_of
from areal_bus.system.devices import cores
from areal_bus.system.encoding import to_system

NUCLEUS_SIZES = "nucleus_sizes"  # the per-token array that `top_p` adds to an answer. 0 is no truncation.

Texts = Annotated[list[Text], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
Words = Annotated[list[str], BeforeValidator(as_words), AfterValidator(require_a_program)]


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
    top_p: Proportion = 1.0
    """Top-p (nucleus) sampling in training. The trainer renormalises over as many tokens as the engine kept.
    1 keeps all tokens. Evaluations use `eval.top_p`."""
    workflow: Text = "single_turn"
    """How an episode runs: `single_turn`, `retry`, `python_tool`, or your `FILE.py:NAME` or `module:NAME`."""
    max_turns: Count = 3
    """The most turns that the model gets in the `retry`, `python_tool` and `OpenEnv` workflows, and in
    `episode.use_tools`."""
    max_turn_tokens: Count | None = None
    """The most tokens in one turn. `null` lets a turn use all that is left of `rollout.max_new_tokens`."""
    stop: Texts = Field(default_factory=list)
    """Strings at which a turn of the model ends. They are trained on, but left out of the turn's text."""
    untrained_models: Texts = Field(default_factory=list)
    """Requests that name one of these models, such as `*haiku*`, are answered but not trained on."""
    json_output: Literal["refuse", "prompt"] = "refuse"
    """What the endpoint does with a request for JSON output, which it cannot enforce. `prompt` shows the
    model the schema in a system message, and its reply may then break it."""
    episode_timeout_s: PositiveFloat = 1800.0
    """An episode that makes no progress for this many seconds costs that answer. Waiting for the engine, a
    swap, a grader or the controller does not count."""
    command: Words | None = None
    """An agent to run for each answer, in place of a workflow, such as `[python, agent.py]`. It reads the row
    as JSON on stdin, and its stdout is graded. It is your own program, and is not confined."""
    command_folder: Text | None = None
    """The folder in which the command starts. `null` is the one in which you start the run."""
    command_columns: Literal["auto", "all"] | list[Text] = "auto"
    """The columns that the command gets beside `messages`: `all`, a list, or `auto` for all but references,
    tests and worked solutions."""
    command_timeout_s: PositiveFloat = 600.0
    """A command that has run for this many seconds is stopped, which costs that answer. Waiting for the
    engine, or for its turn to start, does not count."""
    command_max_calls: Count = 500
    """A command that calls the model more often than this is stopped, and its answer counts as truncated."""
    command_concurrency: Count | None = None
    """The most commands that one generator runs at once. `null` is four for each core."""
    scratch_root: Text | None = None
    """Where commands' scratch folders are made. Reward workers that read them must see it too. `null` is the
    temporary folder, or on several nodes `scratch` in the run folder."""

    @property
    def runs_users_code(self) -> bool:
        """Whether a command or a workflow of the user's own plays the episodes."""
        return bool(self.command) or ":" in self.workflow

    @property
    def is_single_turn(self) -> bool:
        """Only then is each answer graded exactly once, so that a reward can get the whole group."""
        return self.workflow == "single_turn" and not self.command

    @property
    def working_folder(self) -> Path:
        return Path(to_system(self.command_folder or ".")).absolute()

    @property
    def command_script(self) -> Path | None:
        return script_of(self.command, self.working_folder) if self.command else None

    @property
    def commands_at_once(self) -> int:
        return self.command_concurrency or 4 * cores()

    @model_validator(mode="after")
    def _refuse_a_command_and_a_workflow(self) -> Self:
        if self.command and self.workflow != "single_turn":
            raise ValueError(
                f"rollout.command and rollout.workflow ({self.workflow}) both say how an episode runs. Set "
                "rollout.workflow=single_turn to use the command, or rollout.command=null to use the workflow"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_truncations(cls, given: Any) -> Any:
        if isinstance(given, dict) and (keys := given.keys() & {"top_k", "min_p"}):
            raise ValueError(
                f"rollout.{min(keys)} is refused: top-p is the only truncated sampling that a run supports. "
                "Set rollout.top_p, or lower rollout.temperature"
            )
        return given

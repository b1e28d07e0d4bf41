"""The settings for which tasks a run takes, and how their rows are read."""

from typing import Literal

from pydantic import Field

from areal_bus.config.base import Arguments, Section, Sources, Text


class DataConfig(Section):
    train: Sources
    """Training tasks: a file, folder, glob, Hugging Face name, `builtin:word_problems/train`,
    `reasoning_gym:NAME` or `workflow:tasks`, or a list."""
    eval: Sources | dict[str, Sources] | None = None
    """Held-out tasks, named like `data.train`. Give several sets as `{name: set}`, or `null` for none."""
    prompt_key: Text | None = None
    """The column with the question or the chat messages. `null` looks for the usual column names."""
    answer_key: Text | None = None
    """The column with the reference, the correct answer. `null` looks for the usual column names."""
    tests_key: Text | None = None
    """The column with a code task's tests. `null` looks for the usual column names."""
    choice_answers: Literal["auto", "label", "text", "from_0", "from_1"] = "auto"
    """How a reference names the right choice: by its `label`, its `text`, or its number `from_0` or `from_1`.
    `auto` takes the way that fits the file."""
    not_in_prompt: list[Text] = Field(default_factory=list)
    """Columns such as `context`, `choices` or `image` that are no part of the question, despite the name."""
    bad_rows: Literal["refuse", "skip"] = "refuse"
    """A row that cannot be used stops the run before it starts (`refuse`), or is left out (`skip`)."""
    system_prompt: Text | None = None
    """A system message for every task. It replaces any that the task already has."""
    prompt_template: Text | None = None
    """Text to put around each question. `{prompt}` is the question, and `{COLUMN}` any other column."""
    chat_template: bool = True
    """Whether to apply the model's chat template, if it has one, to prompts not yet formatted with it."""
    chat_template_args: Arguments = Field(default_factory=dict)
    """Arguments for the chat template, such as `{enable_thinking: false}`."""
    prefill: bool = False
    """Whether a chat may end with the start of the assistant's turn, which the model then continues."""
    decimal_comma: bool | None = None
    """Whether `3,5` in a CSV file means 3.5. `null` assumes so if semicolons separate the columns."""
    shuffle: bool = True
    """Whether to shuffle the training tasks for each epoch. The order depends on `seed`."""

    @property
    def eval_sets(self) -> dict[str, str | list[str]]:
        return self.eval if isinstance(self.eval, dict) else {"eval": self.eval} if self.eval else {}

"""The settings for which tasks a run takes, and how their rows are read."""

from typing import Any, Literal

from pydantic import Field, model_validator

from areal_bus.config.base import Arguments, Section, Sources, Text
from areal_bus.config.mix import NEEDS_NAMES, Schedule, Source, checked, long_form, schedule_of

_OF_AN_EVAL_SET = "eval/"  # starts the source's name of an evaluation set that has settings of its own


class DataConfig(Section):
    train: Sources | dict[str, Source]
    """Training tasks: a file, folder, glob, Hugging Face name, `builtin:word_problems/train`,
    `reasoning_gym:NAME` or `workflow:tasks`, or a list. For a weighted mix, give
    `{name: {path: ..., weight: ...}}`. Each source may have its own prompts, `reward` and `workflow`."""
    eval: Sources | dict[str, Source] | None = None
    """Held-out tasks, named like `data.train`. Give several sets as `{name: set}`, or `null` for none. A set
    may have its own settings like a source of a mix, and inherits those of the source with its name."""
    prompt_key: Text | None = None
    """The column with the question or the chat messages. `null` looks for the usual column names."""
    answer_key: Text | None = None
    """The column with the reference, the correct answer. `null` looks for the usual column names."""
    response_key: Text | None = None
    """For `algorithm.preset: sft`, the column with the response to learn. `null` tries the usual names."""
    tests_key: Text | None = None
    """The column with a code task's tests. `null` looks for the usual column names."""
    image_key: Text | None = None
    """The column with a row's image or list of images. `null` looks for the usual column names."""
    image_folder: Text | None = None
    """The folder from which the paths of images start. `null` is the folder of each data file."""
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
    sampling: Literal["uniform", "adaptive"] = "uniform"
    """`uniform` takes each training task once an epoch. `adaptive` takes a task less often while its groups'
    rewards are all equal, but at least once in 16 epochs."""

    @property
    def eval_sets(self) -> dict[str, str | list[str]]:
        if isinstance(self.eval, dict):
            return {name: long_form(source)["path"] for name, source in self.eval.items()}
        return {"eval": self.eval} if self.eval else {}

    @property
    def train_sets(self) -> dict[str, str | list[str]]:
        """The paths of each training source. Without a mix there is one, with no name."""
        sources = self.train if isinstance(self.train, dict) else {"": self.train}
        return {name: long_form(source)["path"] for name, source in sources.items()}

    @property
    def mix(self) -> dict[str, Schedule]:
        """The weights of each training source. Empty if `train` is no mix."""
        sources = self.train if isinstance(self.train, dict) else {}
        return {name: schedule_of(source) for name, source in sources.items()}

    @property
    def adaptive_sources(self) -> list[str]:
        """Those of `train_sets` whose sampling is adaptive."""
        sources = self.train if isinstance(self.train, dict) else {"": self.train}
        samplings = {name: long_form(own).get("sampling", self.sampling) for name, own in sources.items()}
        return [name for name, sampling in samplings.items() if sampling == "adaptive"]

    @property
    def source_names(self) -> list[str]:
        """Each value but "" that `Task.source` may have."""
        trained = self.train if isinstance(self.train, dict) else ()
        return list(filter(None, dict.fromkeys([*trained, *map(self.source_of_eval_set, self.eval_sets)])))

    def source_of_eval_set(self, name: str) -> str:
        if isinstance(self.eval, dict) and long_form(self.eval[name]).keys() != {"path"}:
            return _OF_AN_EVAL_SET + name
        return name if isinstance(self.train, dict) and name in self.train else ""

    def settings_of(self, source: str) -> dict[str, dict[str, Any]]:
        """What was given for a source, by its place in the config. Later ones override earlier ones."""
        name = source.removeprefix(_OF_AN_EVAL_SET)
        given = {"train": self.train, "eval": self.eval if name != source else None}
        return {
            f"data.{key}.{name}": long_form(sources[name])
            for key, sources in given.items()
            if isinstance(sources, dict) and name in sources
        }

    @property
    def settings_by_place(self) -> dict[str, dict[str, Any]]:
        """Those of this section, and what was given for each source."""
        of_sources = (pair for source in self.source_names for pair in self.settings_of(source).items())
        return {"data": self.model_dump(), **dict(of_sources)}

    def path_of(self, source: str) -> str | list[str]:
        path: str | list[str] = [*self.settings_of(source).values()][-1]["path"]
        return path

    @model_validator(mode="before")
    @classmethod
    def _check_sources(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in ("train", "eval"):
            if isinstance(given.get(key), list) and any(isinstance(item, dict) for item in given[key]):
                raise ValueError(f"data.{key} {NEEDS_NAMES}, and not a list")
        reading = [name for name in cls.model_fields if name not in ("train", "eval")]
        named = [key for key in ("train", "eval") if isinstance(given.get(key), dict)]
        return given | {key: checked(f"data.{key}", given[key], reading) for key in named}

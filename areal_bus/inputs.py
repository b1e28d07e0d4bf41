"""A run's model, data and user code, read and checked before any weights are loaded."""

import importlib.util
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import get_args

import xxhash

from areal_bus import extensions, users_code
from areal_bus.config.command import find_program
from areal_bus.config.reward_names import built_in_graders, short_names
from areal_bus.config.schema import Config
from areal_bus.data.chat_templates import require_accepted
from areal_bus.data.dataset import DataSet, TaskSource
from areal_bus.data.readings import READING, EarlierRun
from areal_bus.data.rows import refusal
from areal_bus.data.withheld import column_notes
from areal_bus.errors import UserError
from areal_bus.models import source
from areal_bus.models.refusals import require_usable
from areal_bus.records import Role

GRADING = 2  # raise this whenever an evaluation comes to score the same answers differently


@dataclass(frozen=True)
class Inputs:
    config: Config
    model: Path
    train_set: TaskSource
    eval_sets: Mapping[str, TaskSource]
    model_fingerprint: str
    code_fingerprints: dict[Role, str]
    own_notes: tuple[str, ...] = ()  # beside those of each set
    model_commit: str | None = None  # of a hub model

    @cached_property
    def exact_model_fingerprint(self) -> str:
        """It reads all of the weights, where `model_fingerprint` reads slices."""
        return source.exact_fingerprint(self.model)

    @property
    def notes(self) -> list[str]:
        """What the user should know of how the data was read."""
        of_sets = (note for tasks in (self.train_set, *self.eval_sets.values()) for note in tasks.notes)
        return list(dict.fromkeys([*self.own_notes, *of_sets]))

    @property
    def needs_sandbox(self) -> bool:
        has_code = any(tasks.has_code for tasks in (self.train_set, *self.eval_sets.values()))
        grades_code = has_code and bool(built_in_graders(self.config.reward) - {"math"})
        return grades_code or self.config.rollout.workflow == "python_tool"

    def eval_setup(self, name: str) -> str:
        """Equal for two evaluations exactly when their accuracies can be compared."""
        config, rollout, code = self.config, self.config.rollout, self.code_fingerprints
        prompting = {"system_prompt", "prompt_template", "chat_template", "chat_template_args"}
        columns = {"prompt_key", "answer_key", "tests_key", "choice_answers", "not_in_prompt"}
        sampling = config.eval_temperature, config.eval.top_p, config.eval_max_new_tokens
        tasks = self.eval_sets[name]
        setup = [
            [READING, GRADING, tasks.fingerprint, tasks.left_out, tasks.task_count],
            config.data.model_dump(include=prompting | columns),
            [list(short_names(config.reward).values()), config.reward.truncated, code["reward"]],
            [rollout.workflow.rpartition(":")[2], rollout.max_turns, code["generator"]],
            [*sampling, rollout.max_turn_tokens, config.generator.int8],
        ]
        # Each is added only when it is set, so that the hashes of earlier runs stay as they were.
        optional = {"stop", "untrained_models", "json_output"}
        optional |= {"command", "command_columns", "command_max_calls"} if rollout.command else set()
        if given := rollout.model_dump(include=optional, exclude_defaults=True):
            setup.append(given)
        return xxhash.xxh32_hexdigest(json.dumps(setup).encode())


def read_inputs(
    config: Config, for_training: bool = True, earlier: EarlierRun | None = None, commit: str | None = None
) -> Inputs:
    """The quick checks come first. `commit` is that of the hub model with which a resumed run began."""
    cluster = config.cluster
    # Those settings give the nodes programs that this machine may lack. Each generator checks for itself.
    if config.rollout.command and not (cluster.setup or cluster.wrap or "PATH" in cluster.env):
        find_program(config.rollout.command, config.rollout.working_folder)
    code = {role: users_code.fingerprint(config, role) for role in get_args(Role)}
    workflow, built_in = config.rollout.workflow, extensions.names("workflow")
    if workflow not in built_in and not users_code.is_users(workflow):
        raise UserError(
            f'rollout.workflow is "{workflow}", but should be {", ".join(built_in)} or FILE.py:NAME.'
        )
    if for_training and config.lora.rank and not importlib.util.find_spec("peft"):
        raise UserError("lora.rank needs peft, which is not installed. Install the [lora] extra.")
    eval_sets = {
        name: DataSet(sources, config, held_out=True, earlier=earlier)
        for name, sources in config.data.eval_sets.items()
    }
    train_set = (
        DataSet(config.data.train, config, earlier=earlier)
        if for_training
        else next(iter(eval_sets.values()))
    )
    model, commit = source.find_configured_model(config, commit)
    require_usable(model, config.model, for_training)
    notes = list(column_notes(train_set[0], config)) if config.rollout.command else []
    for tasks in (train_set, *eval_sets.values()):
        try:
            require_accepted(tasks, model, config.data.chat_template_args)
        except UserError as error:
            if config.data.bad_rows == "refuse":
                raise refusal(str(error)) from None
            notes.append(
                f"{str(error).rstrip('.')}. Such tasks are dropped and counted when their turn comes."
            )
    limit = source.context_limit(model)
    if limit and config.longest_answer >= limit:
        raise UserError(
            f"model {config.model} holds {limit} tokens, which leaves no room for a prompt beside an answer "
            f"of {config.longest_answer}. Lower max_new_tokens."
        )
    return Inputs(config, model, train_set, eval_sets, source.fingerprint(model), code, tuple(notes), commit)

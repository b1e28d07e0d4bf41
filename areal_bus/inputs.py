"""A run's model, data and user code, read and checked before any weights are loaded."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import get_args

import xxhash

from areal_bus import extensions, users_code
from areal_bus.config.command import find_program
from areal_bus.config.reward_names import built_in_graders, short_names
from areal_bus.config.schema import Config
from areal_bus.data.chat_templates import require_accepted
from areal_bus.data.dataset import DataSet, TaskSource
from areal_bus.data.mix import Mix, by_source
from areal_bus.data.readings import READING, EarlierRun
from areal_bus.data.rows import refusal
from areal_bus.data.withheld import column_notes
from areal_bus.errors import UserError
from areal_bus.images import Image
from areal_bus.models import reward_models, source
from areal_bus.models.refusals import require_usable
from areal_bus.models.routes import require_replayable
from areal_bus.models.teacher import Teacher, find_teacher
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
    # Where sources have code of their own, each evaluation set's share of `code_fingerprints`.
    eval_code: Mapping[str, dict[Role, str]] = field(default_factory=dict)
    teacher: Teacher | None = None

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
        return any(
            (tasks.has_code and built_in_graders(own.reward) - {"math"})
            or own.rollout.workflow == "python_tool"
            for tasks in (*by_source(self.train_set).values(), *self.eval_sets.values())
            for own in [self.config.for_source(tasks.source)]
        )

    def image(self, digest: str) -> Image | None:
        """Of any row. It reads the disk."""
        sets = (self.train_set, *self.eval_sets.values())
        return next(filter(None, (tasks.image(digest) for tasks in sets)), None)

    def eval_setup(self, name: str) -> str:
        """Equal for two evaluations exactly when their accuracies can be compared."""
        config = self.config.for_source(self.eval_sets[name].source)
        rollout, code = config.rollout, self.eval_code.get(name, self.code_fingerprints)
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
        if config.data.response_key:
            setup.append(config.data.response_key)
        if config.images.processor:
            setup.append(sorted(config.images.processor.items()))
        if judged := reward_models.identity(config.reward):
            setup.append(judged)
        return xxhash.xxh32_hexdigest(json.dumps(setup).encode())


def read_inputs(
    config: Config,
    for_training: bool = True,
    earlier: EarlierRun | None = None,
    commit: str | None = None,
    as_text: Collection[str] = (),
) -> Inputs:
    """The quick checks come first. `commit` is that of the hub model with which a resumed run began.

    `as_text` names training sources whose images are not read.
    """
    configs = config.source_configs
    for name, own in configs.items():
        with naming_the_source(name):
            _require_a_workflow(own)
            if name:  # so that the message for a missing file names the source
                _code_of(own)
    code = _code_of(config)
    reward_models.require_usable([own.reward for own in config.configs_in_use.values()], config, for_training)

    find_model = cache(partial(source.find_configured_model, config, commit))

    def reads_images(name: str, held_out: bool) -> bool:
        is_text = not held_out and (config.teacher.model or name in as_text)
        return not is_text and source.has_an_image_processor(find_model()[0])

    def read(paths: str | list[str], name: str, held_out: bool) -> DataSet:
        with naming_the_source(name):
            are_read = partial(reads_images, name, held_out)
            return DataSet(paths, configs[name], held_out, earlier, name, are_read)

    data = config.data
    eval_sets = {
        name: read(paths, data.source_of_eval_set(name), True) for name, paths in data.eval_sets.items()
    }
    sources = {name: read(paths, name, False) for name, paths in data.train_sets.items() if for_training}
    sets = [*sources.values(), *eval_sets.values()]
    train_set: TaskSource = Mix(sources) if sources and data.mix else sets[0]
    model, commit = find_model()
    require_usable(model, config.model, for_training)
    if for_training:
        require_replayable(config, model)
    notes: list[str] = []
    for tasks in sources.values() or sets[:1]:
        if configs[tasks.source].rollout.command:
            notes += column_notes(tasks[0], configs[tasks.source])
    for tasks in sets:
        notes += _template_notes(tasks, model, configs[tasks.source])
    notes += _sampling_notes(config, sources)
    limit = source.context_limit(model)
    if limit and config.longest_answer >= limit:
        raise UserError(
            f"model {config.model} holds {limit} tokens, which leaves no room for a prompt beside an answer "
            f"of {config.longest_answer}. Lower max_new_tokens."
        )
    eval_code = {
        name: _code_of(_without_sources(configs[tasks.source], data.eval_sets[name]))
        for name, tasks in eval_sets.items()
        if data.source_names
    }
    teacher = find_teacher(config, model) if for_training else None
    notes += teacher.notes if teacher else ()
    fingerprint = source.fingerprint(model)
    return Inputs(
        config, model, train_set, eval_sets, fingerprint, code, tuple(notes), commit, eval_code, teacher
    )


@contextmanager
def naming_the_source(name: str) -> Iterator[None]:
    """Messages name settings such as data.answer_key, which a source may have set for itself."""
    try:
        yield
    except UserError as error:
        if not name:
            raise
        raise UserError(f"source {name}: {error}") from None


def _sampling_notes(config: Config, sources: Mapping[str, TaskSource]) -> list[str]:
    """No refusal, because the run may be given more steps later, and what it notes is then of use."""
    groups = config.train.steps * config.train.batch_size
    return [
        f"adaptive sampling skips tasks from their second epoch on, but this run takes {groups} tasks, and "
        f"data.train{name and f'.{name}'} has {len(tasks)}. So it will have no effect there."
        for name, tasks in sources.items()
        if name in config.data.adaptive_sources
        if groups <= len(tasks) and not config.algorithm.resolved.refill
    ]


def _require_a_workflow(config: Config) -> None:
    cluster = config.cluster
    # Those settings give the nodes programs that this machine may lack. Each generator checks for itself.
    if config.rollout.command and not (cluster.setup or cluster.wrap or "PATH" in cluster.env):
        find_program(config.rollout.command, config.rollout.working_folder)
    workflow, built_in = config.rollout.workflow, extensions.names("workflow")
    if workflow not in built_in and not users_code.is_users(workflow):
        raise UserError(
            f'rollout.workflow is "{workflow}", but should be {", ".join(built_in)} or FILE.py:NAME.'
        )


def _code_of(config: Config) -> dict[Role, str]:
    roles = (role for role in get_args(Role) if role != "teacher")  # which runs no code of the user's
    return {role: users_code.fingerprint(config, role) for role in roles}


def _without_sources(config: Config, paths: str | list[str]) -> Config:
    return config.model_copy(update={"data": config.data.model_copy(update={"train": paths, "eval": None})})


def _template_notes(tasks: DataSet, model: Path, config: Config) -> Iterator[str]:
    try:
        require_accepted(tasks, model, config.data.chat_template_args)
    except UserError as error:
        if config.data.bad_rows == "refuse":
            raise refusal(str(error)) from None
        yield f"{str(error).rstrip('.')}. Such tasks are dropped and counted when their turn comes."

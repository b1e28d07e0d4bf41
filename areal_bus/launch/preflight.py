"""Everything that can be found wrong before a model loads."""

import importlib.util
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import structlog
import xxhash

from areal_bus import users_code
from areal_bus.config.load import read_config
from areal_bus.config.render import changes, commented
from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.models import source
from areal_bus.records import Role
from areal_bus.rewards.functions import built_in_graders, short_names
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder, RunInfo
from areal_bus.tasks.dataset import DataSet
from areal_bus.tasks.templates import require_accepted
from areal_bus.tasks.workflows import require_a_workflow

log = structlog.get_logger()
_FIXED_FOR_A_RUN = (
    "seed",
    "data.shuffle",
    "data.prompt_key",
    "data.answer_key",
    "lora.rank",
    "lora.alpha",
    "lora.targets",
)


@dataclass(frozen=True)
class Inputs:
    config: Config
    model: Path
    train_set: DataSet
    eval_sets: dict[str, DataSet]
    model_fingerprint: str
    code_fingerprints: dict[Role, str]

    @property
    def needs_sandbox(self) -> bool:
        has_code = any(each.has_code for each in (self.train_set, *self.eval_sets.values()))
        grades_code = has_code and bool(built_in_graders(self.config.reward) - {"math"})
        return grades_code or self.config.rollout.workflow == "python_tool"

    def eval_setup(self, name: str) -> str:
        """Equal for two evaluations exactly when their accuracies can be compared."""
        config = self.config
        setup = [
            self.eval_sets[name].fingerprint,
            config.data.model_dump(
                include={"system_prompt", "prompt_template", "chat_template", "chat_template_args"}
            ),
            [
                list(short_names(config.reward).values()),
                config.reward.truncated,
                self.code_fingerprints["reward"],
            ],
            [
                config.rollout.workflow.rpartition(":")[2],
                config.rollout.max_turns,
                self.code_fingerprints["generator"],
            ],
            [
                config.eval_temperature,
                config.eval.top_p,
                config.eval_max_new_tokens,
                config.rollout.max_turn_tokens,
                config.generator.int8,
            ],
        ]
        return xxhash.xxh32_hexdigest(json.dumps(setup).encode())


def gather_inputs(config: Config) -> Inputs:
    """Reads and checks, and writes nothing."""
    inputs = read_inputs(config)
    folder = RunFolder(config.output)
    if folder.holds_a_run():
        _require_the_same_run(inputs, folder)
    else:
        folder.require_room_for_a_run()
    return inputs


def read_inputs(config: Config, for_training: bool = True) -> Inputs:
    """The quick checks come first."""
    code = {role: users_code.fingerprint(config, role) for role in get_args(Role)}
    require_a_workflow(config.rollout.workflow)
    if for_training and config.lora.rank and not importlib.util.find_spec("peft"):
        raise UserError("lora.rank needs peft, which is not installed. Install the [lora] extra.")
    eval_sets = {
        name: DataSet(sources, config, held_out=True) for name, sources in config.data.eval_sets.items()
    }
    train_set = DataSet(config.data.train, config) if for_training else next(iter(eval_sets.values()))
    model = source.find_model(config.model)
    for tasks in (train_set, *eval_sets.values()):
        require_accepted(tasks, model, config.data.chat_template_args)
    limit = source.context_limit(model)
    if limit and config.longest_answer >= limit:
        raise UserError(
            f"model {config.model} holds {limit} tokens, which leaves no room for a prompt beside an answer "
            f"of {config.longest_answer}. Lower max_new_tokens."
        )
    return Inputs(config, model, train_set, eval_sets, source.fingerprint(model), code)


def is_finished(config: Config) -> bool:
    """Whether the run in `output` has already done all that the config asks."""
    folder = RunFolder(config.output)
    if not folder.status.exists():
        return False
    status = json.loads(folder.status.read_text())
    return bool(status["state"] == "finished" and status["version"] >= config.train.steps)


def changed_settings(config: Config) -> list[str]:
    folder = RunFolder(config.output)
    if not folder.config.exists():
        return []
    found = changes(read_config(folder.config), config)
    return [f"{name} changes from {old} to {new}" for name, (old, new) in found.items()]


def resume_line(step: int, checkpoint: int) -> str:
    replay = f". Steps {checkpoint + 1} to {step} are replayed first, with today's settings"
    return f"resuming after step {step}{replay if checkpoint < step else ''}"


def open_run(inputs: Inputs) -> RunInfo:
    """Start the run folder, or continue it with today's config. The caller holds its lock."""
    folder = RunFolder(inputs.config.output)
    for change in changed_settings(inputs.config):
        log.info(change)
    if not folder.holds_a_run():
        fingerprints = {
            "model_fingerprint": inputs.model_fingerprint,
            "data_fingerprint": inputs.train_set.fingerprint,
        }
        folder.write_info(RunInfo(id=os.urandom(6).hex(), **fingerprints))
    write_atomically(folder.config, commented(inputs.config))
    return folder.info()


def _require_the_same_run(inputs: Inputs, folder: RunFolder) -> None:
    info, config = folder.info(), inputs.config
    former = read_config(folder.config) if folder.config.exists() else config
    differs = [name for name in changes(former, config) if name in _FIXED_FOR_A_RUN]
    if former.algorithm.resolved.has_values != config.algorithm.resolved.has_values:
        differs.append("algorithm.advantage (only gae has a value head)")
    if info.data_fingerprint != inputs.train_set.fingerprint:
        differs.insert(0, "data.train")
    if info.model_fingerprint != inputs.model_fingerprint:
        differs.insert(0, "model")
    if differs:
        raise UserError(
            f"{folder.path} holds a run with a different {' and '.join(differs)}. "
            "Set output to a new folder, or delete that one to start again."
        )
    reached = max(folder.numbered("weights"), default=0)
    if config.train.steps < reached:
        raise UserError(f"train.steps is {config.train.steps}, but {folder.path} has reached step {reached}.")

"""Starting a run folder, or checking that a config may continue the run in it."""

import json
import os

import structlog

from areal_bus.config.load import read_config
from areal_bus.config.render import changes, commented
from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.inputs import Inputs, read_inputs
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder, RunInfo

log = structlog.get_logger()

_FIXED_FOR_A_RUN = ("seed", "data.shuffle", "data.prompt_key", "data.answer_key", "lora.")


def gather_inputs(config: Config) -> Inputs:
    """Reads and checks, and writes nothing."""
    inputs = read_inputs(config)
    folder = RunFolder(config.output)
    if folder.holds_a_run():
        _require_the_same_run(inputs, folder)
    else:
        folder.require_room_for_a_run()
    return inputs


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
    differs = [name for name in changes(former, config) if name.startswith(_FIXED_FOR_A_RUN)]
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

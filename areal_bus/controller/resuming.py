"""Starting a run folder, or checking that a config may continue the run in it."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace

import structlog

from areal_bus.config.load import read_config
from areal_bus.config.render import changes, commented
from areal_bus.config.reward_names import built_in_graders
from areal_bus.config.schema import Config
from areal_bus.controller.reordering import SameData, match_rows, record_of
from areal_bus.data.readings import READING, EarlierRun
from areal_bus.errors import UserError
from areal_bus.inputs import Inputs, read_inputs
from areal_bus.store.data_record import DataRecord, read_data_record, write_data_record
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder, RunInfo

log = structlog.get_logger()

_FIXED_FOR_A_RUN = ("seed", "data.shuffle", "data.prompt_key", "data.answer_key", "lora.")


def gather_inputs(config: Config) -> Inputs:
    """Reads and checks, and writes nothing."""
    folder = RunFolder(config.output)
    if not folder.holds_a_run():
        inputs = read_inputs(config)
        folder.require_room_for_a_run()
        return inputs
    record = read_data_record(folder)
    former = read_config(folder.config) if folder.config.exists() else config
    earlier = EarlierRun(former, record.reading) if record.first_reading < READING else None
    inputs = read_inputs(config, earlier=earlier)
    same_data = match_rows(record, inputs.train_set, config.data)
    _require_the_same_run(inputs, folder, former, has_the_same_data=same_data is not None)
    assert same_data
    return replace(inputs, own_notes=(*_what_changed(inputs, record, same_data), *inputs.own_notes))


def is_finished(config: Config) -> bool:
    """Whether the run in `output` has already done all that the config asks."""
    folder = RunFolder(config.output)
    if not folder.status.exists():
        return False
    status = json.loads(folder.status.read_bytes())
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
    for note in inputs.notes:
        log.info(note)
    if not folder.holds_a_run():
        fingerprints = {
            "model_fingerprint": inputs.model_fingerprint,
            "data_fingerprint": inputs.train_set.fingerprint,
            "model_commit": inputs.model_commit,
        }
        folder.write_info(RunInfo(id=os.urandom(6).hex(), **fingerprints))
        write_data_record(folder, record_of(inputs.train_set))
    write_atomically(folder.config, commented(inputs.config))
    return folder.info()


def _what_changed(inputs: Inputs, record: DataRecord, same_data: SameData) -> Iterator[str]:
    """The sets' own notes follow these lines, and give the rows."""
    is_older, sets = record.reading < READING, (inputs.train_set, *inputs.eval_sets.values())
    if is_older and built_in_graders(inputs.config.reward):
        yield "the built-in rewards have changed since this run began, so some answers score differently."
    if is_older and inputs.eval_sets:
        yield "evaluation has changed since this run began, so new results are not compared with old ones."
    if is_older and (same_data.notes or not all(tasks.is_plain for tasks in sets)):
        yield "this run began with an earlier release, and its rows now read differently. What changed:"
        yield from same_data.notes
    before, now = len(same_data.today) - len(record.left_out), len(inputs.train_set)
    if before != now or record.left_out != inputs.train_set.left_out:
        yield (
            f"the tasks of data.train change, from {before} to {now}. The run keeps its place, and each "
            "epoch still takes each task once. Answers that it already has are trained on as they are."
        )


def _require_the_same_run(inputs: Inputs, folder: RunFolder, former: Config, has_the_same_data: bool) -> None:
    info, config = folder.info(), inputs.config
    differs = [name for name in changes(former, config) if name.startswith(_FIXED_FOR_A_RUN)]
    if former.algorithm.resolved.has_values != config.algorithm.resolved.has_values:
        differs.append("algorithm.advantage (only gae has a value head)")
    if not has_the_same_data:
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

"""Starting a run folder, or checking that a config may continue the run in it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import structlog

from areal_bus.config.load import read_config
from areal_bus.config.render import changes, commented
from areal_bus.config.reward_names import built_in_graders
from areal_bus.config.schema import Config
from areal_bus.controller.copies import (
    forbidden_changes,
    recorded_settings,
    require_no_differences,
    wrong_copies,
)
from areal_bus.controller.inspection import Parts, copy_of_the_ledger, final_model
from areal_bus.controller.mix_record import require_the_same_sources
from areal_bus.controller.reordering import SameData, match_rows, record_of, sources_read_as_text
from areal_bus.data.readings import READING, EarlierRun
from areal_bus.errors import UserError
from areal_bus.events import Status
from areal_bus.inputs import Inputs, read_inputs
from areal_bus.records import State
from areal_bus.schedule.history import History
from areal_bus.store.damage import repair_advice
from areal_bus.store.data_record import DataRecord, read_data_record, write_data_record
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import FORMAT, RunFolder, RunInfo
from areal_bus.store.kept_images import image_files

log = structlog.get_logger()

RESTARTED = "AREAL_BUS_RESTARTED"  # set for a controller that its supervisor has started again
_SPARE_BYTES_TO_READ = 4 << 30  # older checkpoints can come to terabytes, which only `repair` reads in full


def prepare_resume(config: Config, deep: bool = True) -> None:
    """Raise if a part that the run needs is damaged. Otherwise write again what the ledger holds a copy of.

    Without `deep`, large files are checked only by their sizes.
    """
    folder = RunFolder(config.output)
    if not folder.has_parts_of_a_run():
        return
    folder.require_a_known_format()
    with copy_of_the_ledger(folder) as ledger:
        wrong = list(wrong_copies(folder, ledger, config))
        for path, text, damage in wrong:
            if damage and text is None and path != folder.status:
                raise damage
        if recorded := recorded_settings(ledger):  # config.yaml may have been edited since
            _require_answers_that_suit(recorded, config, ledger.history())
        parts = Parts(folder, ledger)
        if config.train.steps < parts.released:
            reach = "has reached" if parts.released == parts.committed else "has begun"
            raise UserError(
                f"train.steps is {config.train.steps}, but {folder.path} {reach} step {parts.released}."
            )
        _check_parts(parts, folder, deep, needs_none=is_finished(config))
    for path, text, damage in wrong:
        if damage:
            log.warning(
                f"{damage.finding} It is written again. `areal-bus repair` checks every file of a run."
            )
        if text is not None:
            write_atomically(path, text)
    if is_finished(config) and (damage := final_model(folder).damage(deep)):
        raise damage


def _require_answers_that_suit(recorded: Config, config: Config, history: History) -> None:
    """RL cannot train on a row's response, which has no logprobs, and a sampled answer is no example."""
    has_answers = history.ready or history.checkpoint < history.released
    if has_answers and recorded.algorithm.resolved.is_supervised != config.algorithm.resolved.is_supervised:
        raise UserError(
            f"{config.output} still has to train on answers of algorithm.preset={recorded.algorithm.preset}, "
            f"which {config.algorithm.preset} cannot use. Change it in a branch (`areal-bus branch`), or "
            "start a new run with this one's weights as its model."
        )


def _check_parts(parts: Parts, folder: RunFolder, deep: bool, needs_none: bool) -> None:
    spare_bytes = 0
    to_be_replaced = [final_model(folder)] if folder.final.exists() and not needs_none else []
    for part in (*parts.newest_first(), *to_be_replaced):
        is_needed = part.is_needed and not needs_none
        if not is_needed:
            spare_bytes += sum(
                path.stat().st_size for path in (part.path, *part.path.glob("*")) if path.is_file()
            )
        if damage := part.damage(deep and (is_needed or spare_bytes < _SPARE_BYTES_TO_READ)):
            if is_needed:
                raise damage
            if deep:  # or each restart of the controller would say it again
                log.warning(f"{damage.finding} The run does not need it now. {repair_advice(folder.path)}")


def gather_inputs(config: Config) -> Inputs:
    """Reads and checks, and writes nothing."""
    folder = RunFolder(config.output)
    if not folder.holds_a_run():
        inputs = read_inputs(config)
        folder.require_room_for_a_run()
        return inputs
    record = read_data_record(folder)
    former = read_config(folder.config) if folder.config.exists() else config
    earlier = (
        EarlierRun(former, record.reading) if record.first_reading < READING and not config.data.mix else None
    )
    info = folder.info()
    names_the_same = (former.model, former.model_revision) == (config.model, config.model_revision)
    commit = info.model_commit if names_the_same else None
    inputs = read_inputs(config, earlier=earlier, commit=commit)
    if as_text := sources_read_as_text(record, inputs):
        inputs = read_inputs(config, earlier=earlier, commit=commit, as_text=as_text)
        note = "this run began without its rows' images, and goes on so. A new run would show them."
        inputs = replace(inputs, own_notes=(note, *inputs.own_notes))
    if info.code_fingerprints and info.code_fingerprints != inputs.code_fingerprints:
        if RESTARTED in os.environ:  # running workers go on with the code that they have
            inputs = replace(inputs, code_fingerprints=info.code_fingerprints, eval_code={})
        else:
            note = "your own code has changed since this run last ran, and the new code takes effect."
            inputs = replace(inputs, own_notes=(note, *inputs.own_notes))
    same_data = match_rows(record, inputs.train_set, config.data)
    _require_the_same_run(inputs, folder, former, has_the_same_data=same_data is not None)
    assert same_data
    if config.data.mix:
        require_the_same_sources(record, inputs.train_set, config.output)
        return inputs
    return replace(inputs, own_notes=(*_what_changed(inputs, record, same_data), *inputs.own_notes))


def is_finished(config: Config) -> bool:
    """Whether the run in `output` has already done all that the config asks."""
    folder = RunFolder(config.output)
    status = _stored_status(folder)
    has_finished = status and status.state == "finished" and status.version >= config.train.steps
    return bool(has_finished and folder.final.exists())


def ended_as(folder: RunFolder) -> State | None:
    return status.state if (status := _stored_status(folder)) else None


def _stored_status(folder: RunFolder) -> Status | None:
    with suppress(FileNotFoundError, ValueError):
        return Status.model_validate_json(folder.status.read_bytes())
    return None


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
        info = RunInfo(
            id=os.urandom(6).hex(),
            model_fingerprint=inputs.model_fingerprint,
            data_fingerprint=inputs.train_set.fingerprint,
        )
        folder.write_info(info)
        write_data_record(folder, record_of(inputs.train_set))
    write_atomically(folder.config, commented(inputs.config))
    info = folder.info()
    info.format = FORMAT  # an earlier release would not know what to keep
    info.exact_model_fingerprint, info.model_commit = inputs.exact_model_fingerprint, inputs.model_commit
    info.code_fingerprints, info.model_fingerprint = inputs.code_fingerprints, inputs.model_fingerprint
    return info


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


def _failed_before_training(folder: RunFolder) -> bool:
    status, has_weights = _stored_status(folder), folder.numbered("weights") or folder.numbered("checkpoints")
    return bool(status and status.state == "failed" and not status.version and not has_weights)


def _require_the_same_run(inputs: Inputs, folder: RunFolder, former: Config, has_the_same_data: bool) -> None:
    info, config = folder.info(), inputs.config
    differs = forbidden_changes(former, config)
    if _failed_before_training(folder):  # perhaps of a mistyped lora.targets, which the trainer finds
        has_prompts_with_images = any(image_files(folder))  # which images.processor has shaped
        free = ("lora.", "images.train_tower") if has_prompts_with_images else ("lora.", "images.")
        differs = [name for name in differs if not name.startswith(free)]
    if not has_the_same_data:
        differs.insert(0, "data.train" + " (its images count too)" * bool(inputs.train_set.rows_with_images))
    sampled, exact = info.model_fingerprint, info.exact_model_fingerprint  # either may be unknown
    if (sampled and sampled != inputs.model_fingerprint) or (
        exact and exact != inputs.exact_model_fingerprint
    ):
        differs.insert(0, "model")
    require_no_differences(folder, differs)
    reached = max(folder.numbered("weights"), default=0)
    if config.train.steps < reached:
        raise UserError(f"train.steps is {config.train.steps}, but {folder.path} has reached step {reached}.")

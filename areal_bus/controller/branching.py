"""`areal-bus branch`: a new run folder that goes on from another's checkpoint."""

import os
import shutil
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import structlog

from areal_bus.config.load import read_config
from areal_bus.config.render import commented
from areal_bus.config.schema import Config
from areal_bus.controller.copies import forbidden_changes, recorded_settings
from areal_bus.controller.inspection import Parts, copy_of_the_ledger
from areal_bus.controller.ledger import Ledger
from areal_bus.controller.rewinding import forget_missing_weights, leave_stopped, rewind
from areal_bus.errors import UserError
from areal_bus.store.damage import MISSING, Damaged
from areal_bus.store.data_record import DataRecord, read_data_record, write_data_record
from areal_bus.store.evaluations import stored_evaluations
from areal_bus.store.files import atomic_folder, write_atomically
from areal_bus.store.folder import FORMAT, Parent, RunFolder, RunInfo
from areal_bus.store.kept_images import digests_in, files_of_groups
from areal_bus.store.space import naming_a_full_disk

log = structlog.get_logger()
_TRIES = 5


def branch(parent: RunFolder, config: Config, step: int | None) -> int:
    """`config` has the new folder as its output. Returns the step, which by default is the newest kept."""
    # A live run may rewrite its ledger, or delete the checkpoint, as they are copied. That looks like damage.
    for _ in range(_TRIES - 1 if parent.has_controller() else 0):
        with suppress(Damaged):
            return _branch(parent, config, step)
    return _branch(parent, config, step)


def _branch(parent: RunFolder, config: Config, step: int | None) -> int:
    target = Path(config.output)
    _require_room(parent, target)
    with copy_of_the_ledger(parent) as ledger:
        former = recorded_settings(ledger) or read_config(parent.config)
        if differs := forbidden_changes(former, config):
            raise UserError(
                f"a branch cannot change {' and '.join(differs)}. For that, start a new run, "
                f"with model={parent.path}/weights/STEP if it is to begin from those weights."
            )
        step = _kept_step(parent, ledger, step)
        known = ledger.copies()  # rather than the files, which may be damaged
        info = RunInfo.model_validate_json(known["run.json"]) if "run.json" in known else parent.info()
        reading = known.get(parent.data_reading.name)
        data = DataRecord.model_validate_json(reading) if reading else read_data_record(parent)
        origin = Parent(path=str(parent.path.absolute()), id=info.id, step=step)
        own = {
            "format": FORMAT,
            "id": os.urandom(6).hex(),
            "former_ids": [],
            "pid": 0,
            "address": "",
            "ports": {},
            "parent": origin,
        }
        if (former.teacher.model, former.teacher.revision) != (config.teacher.model, config.teacher.revision):
            own |= {"teacher_fingerprint": None, "teacher_commit": None}
        try:
            with naming_a_full_disk(target.parent), atomic_folder(target) as unfinished:
                new = RunFolder(unfinished)
                _copy_state(parent, new, ledger, step)
                _copy_evaluations(parent, new, ledger, step)
                new.write_info(info.model_copy(update=own))
                write_data_record(new, data)
                write_atomically(new.config, commented(config))
                with closing(Ledger(new)) as own_ledger:
                    own_ledger.transact([partial(_go_back, own_ledger, step, data)])
                    leave_stopped(own_ledger, config.output, config)
                _require_room(parent, target)  # again, because the copy can take minutes, and replaces it
        except OSError as error:
            raise UserError(f"{target}: cannot make the folder: {error}.") from None
    return step


def _require_room(parent: RunFolder, target: Path) -> None:
    if target.resolve().is_relative_to(parent.path.resolve()):
        raise UserError(
            f"{target} is within {parent.path}, which a branch leaves as it is. Name another folder."
        )
    if target.is_symlink() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
        raise UserError(f"{target} exists already. Name a new folder.")


def _kept_step(parent: RunFolder, ledger: Ledger, step: int | None) -> int:
    recorded = ledger.checkpoint_checksums()
    if step is None and recorded:
        return max(recorded)
    kept = [kept for kept in recorded if parent.checkpoint(kept).exists()]
    if step is None or (step and step not in kept):
        steps = f"It keeps those of steps {', '.join(map(str, kept))}" if kept else "It keeps none"
        wanted = "" if step is None else f" of step {step}"
        raise UserError(
            f"{parent.path} has no checkpoint{wanted}. {steps}, and --step 0 starts from the model."
        )
    return step


def _copy_state(parent: RunFolder, new: RunFolder, ledger: Ledger, step: int) -> None:
    """Copies, not links, so that damage to one run cannot reach the other. The copies are verified."""
    ledger.db.execute("VACUUM INTO ?", (str(new.ledger),))
    if not step:
        return
    for source in (*parent.checkpoint(step).rglob("*"), *parent.weights(step).rglob("*")):
        _copy_file(source, parent, new)
    parts = Parts(new, ledger)
    if damage := parts.checkpoint(step).damage():
        source = parent.path / damage.path.relative_to(new.path)
        raise Damaged(source, f"{'is damaged' if source.exists() else MISSING}, so branch from another step")
    if new.weights(step).exists() and parts.versions()[step].damage():
        shutil.rmtree(new.weights(step))  # the trainer writes them again from the checkpoint


def _copy_evaluations(parent: RunFolder, new: RunFolder, ledger: Ledger, step: int) -> None:
    for stored in stored_evaluations(parent, ledger.history().evaluations):
        if stored.step <= step:
            _copy_file(stored.path, parent, new)
    for part in Parts(new, ledger).evaluations():
        if part.damage():
            source = parent.path / part.path.relative_to(new.path)
            log.warning(f"{source} is damaged, so the branch lacks that evaluation's answers")
            part.path.unlink()
    for digest in set().union(*map(digests_in, files_of_groups(new))):
        _copy_file(parent.image(digest), parent, new)


def _copy_file(source: Path, parent: RunFolder, new: RunFolder) -> None:
    """Without its mode, because the parent may have been made read-only."""
    if source.is_file():
        copy = new.path / source.relative_to(parent.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copyfile(source, copy)


def _go_back(ledger: Ledger, step: int, data: DataRecord) -> None:
    rewind(ledger, step, data)
    ledger.forget_checkpoints(ledger.checkpoint_checksums().keys() - {step})
    forget_missing_weights(ledger)

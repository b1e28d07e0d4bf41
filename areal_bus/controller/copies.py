"""The run folder's small files, which the ledger can write again exactly."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from areal_bus.config.load import read_config
from areal_bus.config.render import changes
from areal_bus.config.schema import Config
from areal_bus.controller.ledger import Ledger
from areal_bus.controller.mix_record import forbidden_source_changes
from areal_bus.errors import UserError
from areal_bus.events import Status
from areal_bus.store.damage import MISSING, Damaged
from areal_bus.store.data_record import DataRecord
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder, RunInfo

_OF_IMAGES = ("images.processor", "images.train_tower")  # stored prompts and checkpoints depend on them
_FIXED_FOR_A_RUN = ("seed", "data.shuffle", "data.prompt_key", "data.answer_key", "lora.", *_OF_IMAGES)
_CHANGES_WITH_EACH_START = {"format", "pid", "address", "ports"}


class WrongCopy(NamedTuple):
    path: Path
    text: str | None  # what it should be, if the ledger knows
    damage: Damaged | None  # None if a crash explains the difference


def wrong_copies(
    folder: RunFolder, ledger: Ledger | None, config: Config | None = None
) -> Iterator[WrongCopy]:
    """`config` is what the run is about to go on with."""
    copies = ledger.copies() if ledger else {}
    if ledger and ledger.found_format < 2:
        del copies[folder.history.name]
    for path in (folder.metrics, folder.evals, folder.history):
        stored = path.read_bytes() if path.exists() else b""
        if path.name in copies and stored != (text := copies[path.name]).encode():
            is_behind = (
                path.exists() and text.encode().startswith(stored) and (stored or text.count("\n") < 3)
            )
            yield WrongCopy(path, text, None if is_behind else _damaged(path))
    for path, kind in (
        (folder.run_info, RunInfo),
        (folder.data_reading, DataRecord),
        (folder.status, Status),
    ):
        known, found = copies.get(path.name), _read(path, kind)
        if found is None and (known or path.exists() or kind is RunInfo):
            was_written = path.exists() or kind is not Status or bool(copies.get(folder.metrics.name))
            yield WrongCopy(path, known, _damaged(path) if was_written else None)
        elif known and found is not None and _meaning(found) != _meaning(json.loads(known)):
            yield WrongCopy(path, known, _damaged(path) if kind is RunInfo else None)
    yield from _wrong_settings(folder, ledger, copies.get(folder.config.name), config)


def _wrong_settings(
    folder: RunFolder, ledger: Ledger | None, known: str | None, config: Config | None
) -> Iterator[WrongCopy]:
    """A user may edit the run's config.yaml and go on with some of the edits, which is no damage."""
    try:
        found = read_config(folder.config)
    except UserError:
        if known or folder.config.exists():
            yield WrongCopy(folder.config, known, _damaged(folder.config))
        return
    if ledger and config and (recorded := recorded_settings(ledger)):
        edited = changes(recorded, found).keys() - {"output"}
        if is_forbidden := bool(forbidden_changes(recorded, found)):
            require_no_differences(folder, forbidden_changes(recorded, config))
        if is_forbidden or (edited and edited <= changes(found, config).keys()):
            yield WrongCopy(folder.config, known, Damaged(folder.config, "is not as the run wrote it"))


def recorded_settings(copy: Ledger) -> Config | None:
    """What the run last ran with, whatever its config.yaml says by now. It writes beside the ledger."""
    if not (text := copy.value("SELECT text FROM files WHERE name = ?", copy.folder.config.name)):
        return None
    write_atomically(copy.folder.config, text)
    return read_config(copy.folder.config)


def forbidden_changes(former: Config, config: Config) -> list[str]:
    differs = [name for name in changes(former, config) if name.startswith(_FIXED_FOR_A_RUN)]
    differs += forbidden_source_changes(former, config)
    if former.algorithm.resolved.has_values != config.algorithm.resolved.has_values:
        differs.append("algorithm.advantage (only gae has a value head)")
    return differs


def require_no_differences(folder: RunFolder, differs: list[str]) -> None:
    if differs:
        raise UserError(
            f"{folder.path} holds a run with a different {' and '.join(differs)}. "
            "Go back to what it had, or set output to a new folder."
        )


def _read(path: Path, kind: type[RunInfo | DataRecord | Status]) -> dict[str, object] | None:
    with suppress(FileNotFoundError, ValueError):
        kind.model_validate_json(stored := path.read_bytes())
        return dict(json.loads(stored))
    return None


def _meaning(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name not in _CHANGES_WITH_EACH_START}


def _damaged(path: Path) -> Damaged:
    return Damaged(path, "is damaged" if path.exists() else MISSING)

"""Versions and the final model, each of which appears whole or not at all."""

from pathlib import Path

from areal_bus.store.files import atomic_folder
from areal_bus.weights.manifest import write_manifest
from areal_bus.weights.tensors import Snapshot


def publish(model: Snapshot, target: Path, version: int) -> str | None:
    """Returns the version's checksum, on the rank that writes."""
    adapter = model.adapter if model.adapter and model.adapter.is_published_alone else None
    if not model.writes:
        if adapter:
            adapter.save(None)
        else:
            model.assist()
        return None
    with atomic_folder(target) as folder:
        (adapter or model).save(folder)
        return write_manifest(folder, version)


def write_final(model: Snapshot, target: Path) -> None:
    if not model.writes:
        model.assist()
        if model.adapter:
            model.adapter.save(None)
        return
    with atomic_folder(target) as folder:
        model.save(folder)
        if model.adapter:
            model.adapter.save(folder / "adapter")
        model.base.write_more_templates(folder)
        write_manifest(folder, None)

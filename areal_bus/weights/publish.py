"""Versions and the final model, each of which appears whole or not at all."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from areal_bus.store.files import atomic_folder
from areal_bus.weights.manifest import seal
from areal_bus.weights.tensors import save_model


def publish(pretrained: Any, dtype: torch.dtype, target: Path, version: int) -> str:
    """Returns the version's checksum."""
    with atomic_folder(target) as folder:
        save_model(pretrained, folder, dtype)
        return seal(folder, version)


def write_final(pretrained: Any, dtype: torch.dtype, target: Path, original: Path) -> None:
    with atomic_folder(target) as folder:
        save_model(pretrained, folder, dtype)
        AutoTokenizer.from_pretrained(original).save_pretrained(folder)
        if (generation := original / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)

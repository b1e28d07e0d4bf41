"""What a trained model keeps of the folder that it started from: everything but the trained tensors.

Files are copied, not saved again by transformers, whose newer formats older releases misread in silence.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from areal_bus.errors import EndsTheRun
from areal_bus.models.digests import stamp
from areal_bus.models.source import text_config, weight_files

_KEPT_FILES = (
    *("config.json", "*_config.json", "chat_template*", "LICENSE*", "NOTICE*"),
    *("tokenizer*", "*vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("*.model", "*.tiktoken", "*.spm", "tekken.json", "bpe.codes", "emoji.json"),
    *("tokenization_*.py", "*processing_*.py"),
)
# Generators can fetch only such names. The others are stray copies, such as "._tokenizer_config.json".
_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_TEMPLATES = "additional_chat_templates"
_GENERATING = ("ForCausalLM", "ForConditionalGeneration")


class BaseModel:
    """It reads the folder once, so that later versions do not depend on what happens to it."""

    def __init__(self, folder: Path) -> None:
        # A model's own code may import any file beside it.
        patterns = (*_KEPT_FILES, "*.py") if text_config(folder).get("auto_map") else _KEPT_FILES
        kept = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
        self._files = {path.name: path.read_bytes() for path in kept if _PLAIN_NAME.fullmatch(path.name)}
        templates = (path for path in (folder / _TEMPLATES).glob("*") if path.is_file())
        self._templates = {path.name: path.read_bytes() for path in templates}
        self._stamps = {path: stamp(path) for path in weight_files(folder)}
        self._holders = {
            name: path
            for path in self._stamps
            for name, tensor in load_state_dict(path, map_location="meta").items()
            if isinstance(tensor, Tensor)  # a pickle may hold anything
        }
        self._untrained: dict[str, Tensor] | None = None

    def write_files(self, target: Path, dtype: torch.dtype, architecture: str) -> None:
        for name, content in self._files.items():
            (target / name).write_bytes(content)
        config = json.loads(self._files["config.json"])
        precision = str(dtype).removeprefix("torch.")
        _set_precision(config, precision)
        config["dtype"] = config["torch_dtype"] = precision  # transformers before 4.56 reads only the second
        config.pop("transformers_weights", None)  # the name of the base model's weights file
        if not all(map(self._has_code_for, config.get("auto_map", {}).values())):
            del config["auto_map"]  # so that trust_remote_code falls back on the class that was trained
        if not any(name.endswith(_GENERATING) for name in config.get("architectures") or ()):
            config["architectures"] = [architecture]
        (target / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

    def _has_code_for(self, reference: object) -> bool:
        """A reference is FILE.CLASS, or REPOSITORY--FILE.CLASS for code that lies elsewhere."""
        return "--" in str(reference) or f"{str(reference).partition('.')[0]}.py" in self._files

    def write_more_templates(self, target: Path) -> None:
        """They lie in a subfolder, which a version cannot have."""
        for name, content in self._templates.items():
            (target / _TEMPLATES).mkdir(exist_ok=True)
            (target / _TEMPLATES / name).write_bytes(content)

    def untrained_tensors(self, written: Collection[str], tied: Collection[str]) -> dict[str, Tensor]:
        """Those that the trainer does not load, such as a drafting head, and other programs may need.

        `written` and `tied` are the stored names of the model's tensors, and the second names of tied ones.
        The first call reads them.
        """
        if self._untrained is None:
            stored = self._holders.keys()
            # If the base names its tensors in another way, the rest would be stale copies of trained ones.
            rest = sorted(stored - {*written, *tied} if stored >= {*written} else ())
            tensors: dict[str, Tensor] = {}
            for path in {self._holders[name] for name in rest}:
                self._require_unchanged(path)
                mapped = load_state_dict(path)
                tensors |= {name: mapped[name].clone() for name in rest if self._holders[name] == path}
                self._require_unchanged(path)
            self._untrained = {name: tensors[name] for name in rest}
        return self._untrained

    def _require_unchanged(self, path: Path) -> None:
        if stamp(path) != self._stamps[path]:
            raise EndsTheRun(f"{path} has changed since the run began. Put the run's model back, and resume.")


def _set_precision(config: dict[str, Any], precision: str) -> None:
    for key in config.keys() & {"dtype", "torch_dtype"}:
        config[key] = precision
    for key, part in config.items():  # a multimodal model's parts have configs of their own
        if key.endswith("_config") and isinstance(part, dict) and key != "quantization_config":
            _set_precision(part, precision)

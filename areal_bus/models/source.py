"""Finding a model's files and reading what they say, without torch."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import xxhash
from safetensors import SafetensorError, safe_open

from areal_bus.config.schema import Config
from areal_bus.errors import UserError

# Code and licences are only copied to the trained model.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*"]
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_LOADED_FIRST = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")


def find_model(model: str, revision: str | None = None) -> Path:
    """The model's folder, downloaded if need be."""
    folder = Path(model).expanduser()
    if not folder.exists():
        if model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise UserError(f"model {model}: no such folder.")
        # A complete cached copy comes first: it works offline, and a resumed run gets the same revision.
        folder = _cached(model, revision) or _download(model, revision)
    if problem := _problem(folder):
        raise UserError(f"model {model}: {problem}. It must be a Hugging Face folder or hub name.")
    return folder


def find_local_model(model: str) -> Path:
    """As `find_model`, with no download."""
    folder = Path(model).expanduser().absolute()
    return (None if folder.exists() else _cached(model)) or find_model(str(folder))


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers loads. A folder may hold others, such as the shards of an earlier save."""
    for name in (text_config(folder).get("transformers_weights"), *_LOADED_FIRST):
        if name and (folder / name).exists():
            if not name.endswith(".index.json"):
                return [folder / name]
            shards = set(json.loads((folder / name).read_bytes())["weight_map"].values())
            return [folder / shard for shard in sorted(shards)]
    return _all_weight_files(folder)


def _all_weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)), [])


def text_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    return config | (config.get("text_config") or {})


def context_limit(folder: Path) -> int | None:
    config = text_config(folder)
    return config.get("max_position_embeddings") or config.get("n_positions")


def context_tokens(config: Config, model: Path) -> int:
    wanted = config.rollout.max_prompt_tokens + config.longest_answer
    return min(wanted, context_limit(model) or wanted)


def tensor_shapes(folder: Path) -> dict[str, list[int]]:
    """Empty for weights in torch's own format, which has no header to read."""
    shapes: dict[str, list[int]] = {}
    for path in weight_files(folder):
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in list(file.keys())}
    return shapes


def parameter_count(folder: Path) -> int:
    if shapes := tensor_shapes(folder):
        return sum(map(math.prod, shapes.values()))
    bytes_each = 2 if "16" in str(text_config(folder).get("torch_dtype")) else 4
    return sum(path.stat().st_size // bytes_each for path in weight_files(folder))


def fingerprint(folder: Path) -> str:
    """Tells models apart in milliseconds, from their settings, tokenizer and slices of their weights."""
    hasher = xxhash.xxh3_128()
    for name in ("config.json", "chat_template.jinja", *_TOKENIZER_FILES):
        if (folder / name).exists():
            hasher.update((folder / name).read_bytes())
    for path in _all_weight_files(folder):  # as in the fingerprints that run folders hold
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(256):
                hasher.update(os.pread(file.fileno(), 4096, size * part // 256))
    return hasher.hexdigest()


def matching_model(model: str, controllers_fingerprint: str, commit: str | None = None) -> Path:
    folder = find_model(model, commit)
    if fingerprint(folder) != controllers_fingerprint:
        raise UserError(
            f"model {model}: the files in {folder} differ from the controller's. Copy those here."
        )
    return folder


def _problem(folder: Path) -> str | None:
    has_weights = bool(_all_weight_files(folder))
    if not has_weights and (folder / "adapter_config.json").exists():
        return "it is only a LoRA adapter, which you can merge into its base with peft's merge_and_unload"
    if not has_weights and (folder.suffix == ".gguf" or any(folder.glob("*.gguf"))):
        return "it is in the GGUF format, which cannot be trained or evaluated here"
    try:
        text_config(folder)
    except (OSError, ValueError, AttributeError):
        return "it has no readable config.json"
    if not has_weights:
        return "it has no weights"
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        return "it has no tokenizer"
    try:
        if missing := [path.name for path in weight_files(folder) if not path.exists()]:
            return f"it lacks {missing[0]}"
        parameter_count(folder)
    except (SafetensorError, OSError, ValueError, KeyError):
        return "its weights are damaged or cut short"
    return None


def _cached(name: str, revision: str | None = None) -> Path | None:
    with suppress(OSError, ValueError):
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str) and not _problem(Path(cached).parent):
            return Path(cached).parent
    return None


def _download(name: str, revision: str | None) -> Path:
    try:
        for weights in _WEIGHT_FILES:
            patterns = [*_SMALL_FILES, weights]
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
            if _all_weight_files(Path(folder)):
                break
    except Exception as error:  # the hub's and its HTTP client's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"model {name}: no such folder, and the Hugging Face hub did not provide it ({cause}). "
            "Check the name, your login and the network."
        ) from None
    return Path(folder)

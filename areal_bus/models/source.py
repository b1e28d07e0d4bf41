"""Finding a model's files and reading what they say, without torch."""

import json
import math
import os
import zipfile
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.models import adapters, hub
from areal_bus.models.digests import joint_digest
from areal_bus.models.starting_adapter import adapter_digest, starting_adapter, with_its_base

_LOADED_FIRST = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")
_OTHER_SETTINGS = ("generation_config.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")


def is_on_the_hub(model: str) -> bool:
    return not (
        Path(model).expanduser().exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1
    )


def find_model(model: str, revision: str | None = None) -> Path:
    """The model's folder, downloaded if need be. `revision` is a hub model's branch, tag or commit.

    For a LoRA adapter, that is a folder of links to it and its base: see starting_adapter.py.
    """
    return with_its_base(model, _find(model, revision), _find, fingerprint)


def _find(model: str, revision: str | None = None) -> Path:
    folder = _from_the_hub(model, revision) if is_on_the_hub(model) else Path(model).expanduser()
    if not folder.exists() and not is_on_the_hub(model):
        raise UserError(f"model {model}: no such folder.")
    if problem := _problem(folder):
        raise UserError(f"model {model}: {problem}. It must be a Hugging Face folder or hub name.")
    return folder


def find_local_model(model: str, commit: str | None = None) -> Path:
    """As `find_model`, with no download."""
    return with_its_base(model, _find_locally(model, commit), _find_locally, fingerprint)


def _find_locally(model: str, commit: str | None) -> Path:
    folder = hub.cached(model, commit) if is_on_the_hub(model) else None
    return _find(str(folder or Path(model).expanduser().absolute()))


def find_configured_model(config: Config, commit: str | None = None) -> tuple[Path, str | None]:
    return find_with_commit(config.model, config.model_revision, commit)


def find_with_commit(name: str, revision: str | None, commit: str | None) -> tuple[Path, str | None]:
    """The folder, and a hub model's commit. `commit` is the one that a run began with, which it keeps."""
    if is_on_the_hub(name):
        folder = find_model(name, revision if hub.is_a_commit(revision) else commit or revision)
        return folder, (starting_adapter(folder) or folder).name
    if revision:
        raise UserError(
            f"model_revision is for a model on the Hugging Face hub, and {name} is a folder. "
            "Set model_revision=null."
        )
    return find_model(name), None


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
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in hub.WEIGHT_FILES)), [])


def text_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    return config | (config.get("text_config") or {})


def has_an_image_processor(model: Path) -> bool:
    """Going by its files alone."""
    if not any((model / name).exists() for name in ("preprocessor_config.json", "processor_config.json")):
        return False
    return bool(json.loads((model / "config.json").read_bytes()).get("vision_config"))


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
    hasher = xxhash.xxh3_128(adapter_digest(folder))
    for name in ("config.json", "chat_template.jinja", *_TOKENIZER_FILES):
        if (folder / name).exists():
            hasher.update((folder / name).read_bytes())
    for path in _all_weight_files(folder):  # as in the fingerprints that run folders hold
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(256):
                hasher.update(os.pread(file.fileno(), 4096, size * part // 256))
    return hasher.hexdigest()


def exact_fingerprint(folder: Path) -> str:
    """`fingerprint`, and then a hash of every byte of the weights. It takes as long as reading them."""
    others = [folder / name for name in _OTHER_SETTINGS if (folder / name).exists()]
    return f"{fingerprint(folder)} {joint_digest([*weight_files(folder), *others])}"


def matching_model(model: str, controllers_fingerprint: str, commit: str | None = None) -> Path:
    """It takes either kind of fingerprint. To ask again is quick, unless a file has changed."""
    folder = find_model(model, commit)
    ours = exact_fingerprint(folder) if " " in controllers_fingerprint else fingerprint(folder)
    if ours != controllers_fingerprint:
        raise UserError(
            f"model {model}: the files in {folder} differ from the controller's. They have changed since the "
            "run began, or this machine has another copy. Put the run's model there, and start again."
        )
    return folder


def _problem(folder: Path) -> str | None:
    has_weights = bool(_all_weight_files(folder))
    if adapters.is_adapter(folder):
        return (
            None if adapters.weights_file(folder) else "it is only a LoRA adapter's config, with no weights"
        )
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
        if any(map(_is_a_cut_archive, weight_files(folder))):
            return "its weights are damaged or cut short"
    except (SafetensorError, OSError, ValueError, KeyError):
        return "its weights are damaged or cut short"
    return None


def _is_a_cut_archive(path: Path) -> bool:
    """torch saves a zip archive, whose index comes last. Its older format is not one."""
    with path.open("rb") as file:
        return path.suffix == ".bin" and b"PK\3\4".startswith(file.read(4)) and not zipfile.is_zipfile(file)


def _from_the_hub(name: str, revision: str | None) -> Path:
    """A complete cached copy comes first, because it works offline."""
    folder = hub.cached(name, revision)
    problem = (hub.unfinished(name, folder) or _problem(folder)) if folder else None
    return folder if folder and not problem else hub.download(name, revision, problem)

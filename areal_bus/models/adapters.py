"""Reading a peft adapter's folder, and refusing one that is more than plain LoRA, without torch."""

import json
import math
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from areal_bus.errors import UserError

SETTINGS = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
RECORD = "areal_bus.json"  # the run's precision and the base's fingerprint, for which peft has no keys
MERGE_IT = "Merge it into its base with peft's merge_and_unload, and use that."
_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_UNSUPPORTED = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config"),
)
# The others, such as PiSSA, change the base's weights too, which peft repeats each time it loads the adapter.
_PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal")


def is_adapter(folder: Path) -> bool:
    """Whether it holds an adapter and no model."""
    has_a_model = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / SETTINGS).exists() and not has_a_model


def weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHTS if (folder / name).exists()), None)


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        settings = dict(json.loads((folder / SETTINGS).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise UserError(f"adapter {folder}: its {SETTINGS} cannot be read. Use another copy.") from None
    if settings.get("peft_type") != "LORA":
        kind = settings.get("peft_type")
        raise UserError(f"adapter {folder}: its peft_type is {kind}, and only LORA is supported. {MERGE_IT}")
    used = [name for name in _UNSUPPORTED if settings.get(name)]
    if settings.get("bias", "none") != "none":
        used.append("bias")
    if str(settings.get("init_lora_weights", True)).lower() not in _PLAIN_INITIALISATIONS:
        used.append("init_lora_weights")
    if used:
        feature = f"{used[0]}={json.dumps(settings[used[0]])}"
        raise UserError(f"adapter {folder}: it has {feature}, and only plain LoRA is supported. {MERGE_IT}")
    alphas = [settings.get("lora_alpha"), *(settings.get("alpha_pattern") or {}).values()]
    if not all(isinstance(alpha, int | float) for alpha in alphas):
        raise UserError(f"adapter {folder}: its {SETTINGS} has no number for lora_alpha. Use another copy.")
    return settings


def read_record(folder: Path) -> dict[str, str]:
    """Empty for an adapter that another program wrote."""
    try:
        return dict(json.loads((folder / RECORD).read_bytes())) if (folder / RECORD).exists() else {}
    except (OSError, ValueError, TypeError):
        raise UserError(f"{folder / RECORD} cannot be read. Use another copy, or delete that file.") from None


def scale(settings: dict[str, Any], layer: str, rank: int) -> float:
    """What peft multiplies that layer's product by."""
    own = (settings.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in own if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    return float(
        next(alphas, settings["lora_alpha"]) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    )


def layer_ranks(folder: Path, shapes: dict[str, list[int]]) -> dict[str, int]:
    """Each adapted layer's rank, from the shapes of the adapter's tensors, which must all be in pairs."""
    pairs: dict[str, dict[str, list[int]]] = {}
    for name, shape in shapes.items():
        if not (matrix := _MATRIX.fullmatch(name)) or len(shape) != 2:
            raise UserError(f"adapter {folder}: {name} is not a LoRA matrix of a linear layer. {MERGE_IT}")
        pairs.setdefault(matrix[1], {})[matrix[2]] = shape
    for layer, pair in pairs.items():
        if len(pair) < 2 or not 0 < pair["A"][0] == pair["B"][1]:
            raise UserError(
                f"adapter {folder}: a matrix of {layer} is missing or misshapen. Use another copy."
            )
    if not pairs:
        raise UserError(f"adapter {folder}: it holds no matrices. Use another copy.")
    return {layer: pair["A"][0] for layer, pair in pairs.items()}


def require_plain_lora(folder: Path) -> None:
    """From the settings and the header. A file in torch's own format is looked into when it is loaded."""
    read_settings(folder)
    if (folder / WEIGHTS[0]).exists():
        try:
            with safe_open(folder / WEIGHTS[0], "numpy") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in list(file.keys())}
        except (SafetensorError, OSError):
            raise damaged(folder) from None
        layer_ranks(folder, shapes)


def damaged(folder: Path) -> UserError:
    return UserError(f"adapter {folder}: its weights are missing, damaged or cut short. Use another copy.")

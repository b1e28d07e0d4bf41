"""What `dtype: auto` stands for. It needs no torch, so that `check` and the controller can ask."""

import json
from functools import cache
from pathlib import Path

from areal_bus.models.adapters import RECORD, is_adapter
from areal_bus.models.source import text_config
from areal_bus.records import Precision
from areal_bus.store.folder import RunFolder

# A narrower model spends its time between matrix products, where bf16 only adds conversions.
NARROWEST_FOR_BF16 = 512


def cpu_precision(model: Path) -> Precision:
    is_wide = hidden_size(model) >= NARROWEST_FOR_BF16
    return "bfloat16" if is_wide and cores_are_faster_in_bf16() else "float32"


def hidden_size(model: Path) -> int:
    shape = text_config(model)
    return int(shape.get("hidden_size") or shape.get("n_embd") or 0)


@cache
def cores_are_faster_in_bf16(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Intel's cores need AMX: with only AVX-512's bf16 instructions, they are twice as fast in fp32."""
    words = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    return "amx_bf16" in words or {"AuthenticAMD", "avx512_bf16"} <= words


def precision_for_run(setting: Precision, folder: RunFolder) -> Precision:
    """Under auto, a run keeps the precision that it has published in, whatever machine it resumes on."""
    if setting != "auto":
        return setting
    for version in reversed(folder.numbered("weights").values()):
        try:
            # Read the top-level value: a nested text config may have the precision that it was loaded in.
            settings = version / (RECORD if is_adapter(version) else "config.json")
            published = json.loads(settings.read_bytes())["dtype"]
            return "bfloat16" if published == "bfloat16" else "float32"
        except (OSError, ValueError, KeyError):  # it was pruned just now, or is damaged
            continue
    return "auto"

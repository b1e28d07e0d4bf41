"""Checking what a config asks of vLLM, without importing vLLM here."""

import difflib
import subprocess
import sys
from collections.abc import Collection, Mapping
from typing import Any

from areal_bus.errors import UserError

REQUIRED = {
    "generation_config": "vllm",  # the trainer knows nothing of the model's own top-k or penalties
    "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
    "worker_extension_cls": "areal_bus.engines.vllm_worker.WorkerExtension",
}
_RESERVED = {*REQUIRED, "model", "override_generation_config"}
_MAX_TEMPERATURE = 2


def check_options(options: Mapping[str, Any], known: Collection[str]) -> None:
    for name in options:
        if name == "tensor_parallel_size":
            raise UserError(
                f"generator.vllm.{name}: set generator.tensor_parallel, which also hands out GPUs."
            )
        if name in _RESERVED:
            raise UserError(f"generator.vllm.{name} cannot be set: training depends on our value.")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1, 0)[0]
            raise UserError(f'generator.vllm.{name}: vLLM has no such argument. Did you mean "{nearest}"?')


def check_temperature(temperature: float, setting: str = "the temperature") -> None:
    if temperature > _MAX_TEMPERATURE:
        raise UserError(
            f"{setting} is {temperature}, and vLLM takes at most {_MAX_TEMPERATURE}. "
            "Lower it, or set generator.engine=torch."
        )


def installed_options() -> list[str]:
    script = "import vllm; print(*vllm.AsyncEngineArgs.__dataclass_fields__)"
    child = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    if child.returncode:
        raise UserError(f"vLLM is installed but cannot be imported: {child.stderr.strip().splitlines()[-1]}")
    return child.stdout.splitlines()[-1].split()

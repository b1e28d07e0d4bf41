"""Tasks that reasoning-gym generates: `reasoning_gym:NAME[:size=N,seed=N,OPTION=VALUE]`."""

import importlib.util
import json
import os
import subprocess
from collections.abc import Iterator
from typing import Any

from areal_bus.data.source_options import name_and_options
from areal_bus.errors import UserError
from areal_bus.system.processes import child_environment, python_module

TRAINING_SIZE, HELD_OUT_SIZE = 1000, 100


def rows(text: str, held_out: bool) -> Iterator[dict[str, Any]]:
    if not importlib.util.find_spec("reasoning_gym"):
        raise UserError(f"reasoning_gym:{text}: that library is missing. Install the [reasoning-gym] extra.")
    name, options = name_and_options("reasoning_gym", text)
    size = options.pop("size", HELD_OUT_SIZE if held_out else TRAINING_SIZE)
    job = {"name": name, "size": size, "seed": options.pop("seed", 0), "held_out": held_out}
    # Some generators go through sets of strings, whose order only a new process can fix.
    done = subprocess.run(
        python_module("areal_bus.data.gym_generator", json.dumps(job | {"options": options})),
        env=child_environment({"PYTHONHASHSEED": "0"}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode:
        lines = os.fsdecode(done.stderr).strip().splitlines()
        raise UserError(f"reasoning_gym:{text}: {lines[-1] if lines else 'its generator died.'}")
    return map(json.loads, done.stdout.splitlines())

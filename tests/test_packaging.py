"""What installing gives, and what importing takes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_module_and_recipe_and_trains(run, tmp_path):
    sources = {"areal_bus": "areal_bus", "roles": "areal_bus_roles", "configs": "areal_bus_configs"}
    copy, installed = tmp_path / "source", tmp_path / "installed"
    for name in sources:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", installed, copy], check=True)
    for name, package in sources.items():
        for file in (copy / name).rglob("*.*"):
            assert (installed / package / file.relative_to(copy / name)).exists()
    tiny = [f"model={run.settings['model']}", "train.steps=1", "data.eval=null"]
    arguments = [sys.executable, installed / "bin" / "areal-bus", "train", "quickstart", *tiny]
    subprocess.run(arguments, check=True, cwd=run.home, env=os.environ | {"PYTHONPATH": str(installed)})
    assert (run.home / "runs" / "quickstart" / "final" / "model.safetensors").exists()


@pytest.mark.slow
def test_the_light_roles_and_the_command_line_import_no_model_library():
    imports = "import sys, areal_bus.cli.app, areal_bus_roles.controller, areal_bus_roles.reward"
    loaded = subprocess.check_output([sys.executable, "-c", f"{imports}; print(*sys.modules)"], text=True)
    assert not {"torch", "transformers", "vllm", "aiohttp", "reasoning_gym"} & set(loaded.split())

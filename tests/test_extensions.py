"""A new advantage, engine, source of tasks or workflow is one new file, and every part has its layer."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import areal_bus
from areal_bus.config.load import default_config
from areal_bus.errors import UserError

ROOT = Path(__file__).parents[1]


NEW_FILES = {
    "engines/echo_engine.py": "def create(config, model, *_):\n    return 'echo'",
    "data/sources/squares.py": "def rows(name, held_out):\n"
    "    return ({'question': f'{n} squared?', 'answer': n * n} for n in range(int(name)))",
    "rollout/workflows/lucky.py": "async def lucky(episode):\n    return 0.7",
}
USE_THEM = """
import asyncio, json, sys
from areal_bus.config.load import default_config
from areal_bus.engines.load import load_engine
from areal_bus.inputs import read_inputs
from areal_bus.learning.advantages import Advantages
from areal_bus.records import Answer, Group
from areal_bus.rollout.workflows import open_workflow

async def main():
    inputs = read_inputs(config := default_config(sys.argv[1:]))
    group = Group(answers=[Answer.of([1], [0.0], [0], reward) for reward in (0.0, 1.0, 5.0)])
    print([answer.advantage for answer in Advantages(config.algorithm.resolved, 8)([group])])
    print(await load_engine(config, inputs.model, on_gpu=False))
    print(len(inputs.train_set), json.loads(inputs.train_set[3].columns_json)["answer"])
    async with open_workflow(config.rollout.workflow) as workflow:
        print(await workflow(None))

asyncio.run(main())
"""


@pytest.mark.slow
def test_one_new_file_of_each_kind_is_found_by_its_setting(tmp_path, tiny_model):
    package = shutil.copytree(ROOT / "areal_bus", tmp_path / "areal_bus")
    documented = re.search(r"```python\n(.*?)```", (ROOT / "docs/contributing.md").read_text(), re.DOTALL)[1]
    for path, text in (NEW_FILES | {"learning/advantages/median.py": documented}).items():
        (package / path).write_text(text)
    settings = [
        "algorithm={advantage: median, normalise: false}",
        "generator.engine=echo",
        "data.train=squares:4",
    ]
    command = [sys.executable, "-c", USE_THEM, *settings, "rollout.workflow=lucky", f"model={tiny_model}"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.splitlines() == ["[-1.0, 0.0, 4.0]", "echo", "4 9", "0.7"]


@pytest.mark.parametrize(
    ("setting", "choices"),
    [
        ("algorithm.advantage", ".*leave_one_out.* or FILE.py:NAME"),
        ("generator.engine", "auto, .*torch.*vllm"),
    ],
)
def test_a_name_with_no_file_is_refused_with_the_choices(setting, choices):
    with pytest.raises(UserError, match=f"should be {choices}"):
        default_config([f"{setting}=__init__"])


def test_the_layers_contract_leaves_out_no_part_and_lists_no_exception():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (contract,) = [contract for contract in contracts if contract["type"] == "layers"]
    files = [*Path(areal_bus.__file__).parent.iterdir()]
    parts = {f"areal_bus.{path.stem}" for path in files if path.suffix == ".py" or any(path.glob("*.py"))}
    placed = set(re.findall(r"areal_bus\.\w+", " ".join(contract["layers"])))
    assert parts - placed == {"areal_bus.__init__", "areal_bus.__main__"}
    assert "ignore_imports" not in contract

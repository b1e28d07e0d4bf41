import importlib.util
import itertools
import os
from pathlib import Path

# Before torch loads: several processes share few cores.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import pytest
import torch
import uvloop

from tests.support.models import make_model
from tests.support.processes import Command
from tests.support.runs import Run

SHARED = Path(__file__).parents[2] / "shared"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        lacking = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        lacking("needs vLLM: `make vllm-cpu` builds it for a machine with no GPU")


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch, request):
    """No test sees the user's key or runs, or another test's."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in ("AREAL_BUS_KEY_FILE", "AREAL_BUS_CONTROLLER"):
        monkeypatch.delenv(name, raising=False)
    if not any(request.node.get_closest_marker(name) for name in ("gpu", "vllm")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def shared_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the data sets in ../shared/data")
    return SHARED / "data"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny"), tie_word_embeddings=True)


@pytest.fixture
def command(tmp_path):
    started, numbers = [], itertools.count()

    def start(*arguments, **options):
        started.append(Command(arguments, tmp_path / f"command-{next(numbers)}", **options))
        return started[-1]

    yield start
    for each in started:
        each.kill()


@pytest.fixture
def run(command, tmp_path, tiny_model):
    return Run(command, tmp_path / "a run", tiny_model)


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}

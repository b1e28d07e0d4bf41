import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Before torch loads: several processes share few cores.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ["AREAL_BUS_CACHE"] = os.devnull  # for fixtures of a wider scope than `own_home`
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes would each compile the package

import pytest
import uvloop

from tests.support.network import Network

SHARED = Path(__file__).parents[2] / "shared"
OWN_PYTHONS = ("agents", "openenv", "verifiers")  # each is a marker, a target of make and a folder in .venv


# torch is imported only inside functions here, so that xdist's main process does not hold up its workers.
@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return (os.cpu_count() or 1) + 1  # tests of leases and launchers spend much of their time waiting


def pytest_addoption(parser):
    parser.addoption("--families", action="store_true", help="also run the tests marked `families`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`make test-quick` leaves out whatever starts processes or needs more than Python."""
    has_gpu()  # asked now, because CUDA reads CUDA_VISIBLE_DEVICES once, and most tests blank it
    if not config.getoption("--families"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("families")])
        items[:] = [item for item in items if not item.get_closest_marker("families")]
    for item in items:
        needs = {*item.fixturenames, *(marker.name for marker in item.iter_markers())}
        if needs & {"command", "network", "tmux", "vllm", "gpu", "root", "programs", *OWN_PYTHONS}:
            item.add_marker("slow")
    items.sort(key=lambda item: not item.get_closest_marker("slow"))  # so that all workers end together


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")
    lacking = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        lacking("needs vLLM: `make vllm-cpu` builds it for a machine with no GPU")
    for name in filter(item.get_closest_marker, OWN_PYTHONS):
        if not Path(sys.prefix, name, "bin", "python").exists():
            lacking(f"needs a virtual environment of its own: `make {name}` builds it")
    if item.get_closest_marker("root") and os.geteuid():
        lacking("needs root, to make namespaces and mounts")
    for marker in (*item.iter_markers("root"), *item.iter_markers("programs")):
        if absent := [name for name in marker.args if not shutil.which(name)]:
            lacking(f"needs {', '.join(absent)}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failure shows the end of each command's log."""
    report = yield
    if report.failed and (folder := item.funcargs.get("tmp_path")):
        for log in sorted(folder.glob("command-*.err"), key=lambda path: int(path.stem.split("-")[1])):
            report.sections.append((log.name, log.read_text(errors="replace")[-1500:]))
    return report


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch, request):
    """No test sees the user's key or runs, or another test's."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("AREAL_BUS_CACHE", str(tmp_path / "cache"))
    for name in ("AREAL_BUS_KEY_FILE", "AREAL_BUS_CONTROLLER"):
        monkeypatch.delenv(name, raising=False)
    if request.node.get_closest_marker("vllm"):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    else:  # an earlier test's vLLM engine has set it for this whole process
        monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    if not any(request.node.get_closest_marker(name) for name in ("gpu", "vllm")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def shared_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the data sets in ../shared/data")
    return SHARED / "data"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import make_model

    return make_model(tmp_path_factory.mktemp("tiny"), tie_word_embeddings=True)


@pytest.fixture
def command(tmp_path):
    from tests.support.runs import commands_in

    with commands_in(tmp_path) as start:
        yield start


@pytest.fixture
def run(command, tmp_path, tiny_model):
    from tests.support.runs import Run

    return Run(command, tmp_path / "a run", tiny_model)


@pytest.fixture
def network():
    with Network() as made:
        yield made


@pytest.fixture
def tmux(monkeypatch):
    """A server of our own. Its socket's path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMUX_TMPDIR", folder)
        monkeypatch.setenv("HOME", folder)  # or it would run the user's .tmux.conf, with any plugins
        for name in ("TMUX", "COLUMNS", "LINES"):
            monkeypatch.delenv(name, raising=False)
        # Named, because readline sets those sizes where os.environ does not see them.
        options = {"capture_output": True, "text": True, "env": os.environ}
        yield lambda *arguments: subprocess.run(["tmux", *arguments], **options).stdout
        subprocess.run(["tmux", "kill-server"], capture_output=True)


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}

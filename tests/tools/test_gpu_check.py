"""The runner behind `make gpu`, with pieces that need no model."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from areal_bus import load_config
from areal_bus.cli.estimates import trainer_bytes
from tests.support.gpu_pieces import SLEEP
from tools.bench.gpu.job import SHAPES
from tools.bench.gpu.runner import Results


def run_pieces(folder, limit_s, *names):
    command = [sys.executable, "-m", "tests.support.gpu_pieces", folder, str(limit_s), *names]
    status = subprocess.run(command, cwd=Path(__file__).parents[2]).returncode
    return status, json.loads((folder / "out.json").read_text())["pieces"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the runner")
@pytest.mark.slow
def test_pieces_add_to_one_file_and_a_bad_one_ends_only_its_own_processes(tmp_path):
    bystander = subprocess.Popen(SLEEP)
    try:
        for limit_s in (1, 4, 16, 64):  # the shortest in which this machine gets as far as hanging
            status, pieces = run_pieces(tmp_path, limit_s, "hangs")
            assert status == 1
            if pieces["hangs"]["figures"]:
                break
        assert run_pieces(tmp_path, 60, "fails", "passes")[0] == 1
        status, pieces = run_pieces(tmp_path, 60, "skips")
        assert status == 0 and bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()
    statuses = {name: piece["status"] for name, piece in pieces.items()}
    assert statuses == {"hangs": "timed out", "fails": "failed", "passes": "passed", "skips": "skipped"}
    assert pieces["passes"]["figures"] == {"rate": 3}
    assert pieces["skips"]["skipped"] == {"all of it": "needs TRL"}
    assert pieces["fails"]["last_output"] == ["error: a kernel is wrong"]
    assert not psutil.pid_exists(pieces["fails"]["figures"]["orphan"])
    assert not psutil.pid_exists(pieces["hangs"]["figures"]["child"])


def test_results_from_another_device_are_not_mixed_in(tmp_path):
    results = Results(tmp_path / "out.json")
    results.describe(device="cpu")
    results.record("tests", {"status": "skipped"})
    Results(results.path).describe(device="cpu")
    with pytest.raises(SystemExit, match="is for the device cpu, not H100"):
        Results(results.path).describe(device="H100")


@pytest.mark.parametrize("compiled", [True, False])
def test_the_trainers_pieces_fit_one_80_gb_gpu(tmp_path, compiled):
    shape = SHAPES["1.5b"]
    (tmp_path / "config.json").write_text(json.dumps(shape.model | {"tie_word_embeddings": True}))
    config = load_config("math-1.5b", ["output=unused", *shape.recipe, f"train.compile={compiled}"])
    assert trainer_bytes(config, tmp_path, 1_543_714_304, on_gpu=True) < 70e9

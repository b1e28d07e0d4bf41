"""`check` on the recipe for Qwen3-30B-A3B, with files of its real shapes that hold nothing."""

import json
import re

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from areal_bus import load_config
from areal_bus.cli.estimates import trainer_bytes
from areal_bus.launch.cluster import plan_cluster
from areal_bus.models.routes import require_replayable, routing_bytes
from areal_bus.models.source import parameter_count
from areal_bus.weights.streaming import _header
from tests.support.models import make_tokenizer
from tests.support.runs import questions, write_rows
from tools.bench.h100_model.recipes import QWEN3_30B_A3B, RECIPES

RECIPE = "math-30b-a3b"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("30b"), transformers.AutoConfig.for_model(**QWEN3_30B_A3B)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    layout = revert_weight_conversion(empty, empty.state_dict())
    with (folder / "model.safetensors").open("wb") as file:
        file.write(_header(layout)[0])
        file.truncate(file.tell() + sum(tensor.nbytes for tensor in layout.values()))  # a sparse file
    (folder / "config.json").write_text(json.dumps(QWEN3_30B_A3B | {"torch_dtype": "bfloat16"}))
    make_tokenizer().save_pretrained(folder)
    yield folder
    (folder / "model.safetensors").unlink()


def test_its_trainers_fit_their_gpus_and_its_groups_have_room_for_routes(model):
    config = plan_cluster(load_config(RECIPE, ["experts.replay_routing=true"])).config
    assert config.train.ranks == RECIPES[RECIPE].ranks
    assert parameter_count(model) == 30_532_122_624
    assert 40e9 < trainer_bytes(config, model, parameter_count(model), on_gpu=True) < 70e9
    assert routing_bytes(config, model) == 4 + 48 * 8
    require_replayable(config, model)


@pytest.mark.families
def test_check_accepts_it_and_counts_active_parameters_and_host_memory(model, call, tmp_path):
    data = write_rows(tmp_path / "math.jsonl", questions(8, answer="4"))
    report = call("check", RECIPE, f"model={model}", f"data.train={data}", "data.eval=null").out
    assert "30532.1M parameters, of which a token uses 3353.0M" in report
    assert float(re.findall(r"trainer host memory: about ([\d.]+) GB", report)[0]) < 61

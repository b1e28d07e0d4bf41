"""`check` says which path a model will take, and the trainer then takes it."""

import re

import pytest

from areal_bus.cli.model_report import model_lines
from areal_bus.config.images import ImagesConfig
from areal_bus.config.schema import GeneratorConfig
from areal_bus.errors import UserError
from areal_bus.models.experts import GROUPED
from areal_bus.models.source import tensor_shapes
from tests.families.plain import every_family, learner_for
from tests.support import vision
from tests.support.batches import learner_config
from tests.support.models import edit_tensors, make_model
from tests.support.processes import Call
from tests.support.zoo import ZOO, checkpoint


def report_on(model, on_gpu=False, **generator):
    config = learner_config(model).model_copy(update={"generator": GeneratorConfig(**generator)})
    return dict(line.split(": ", 1) for line in model_lines(config, model, on_gpu))


@pytest.mark.table(column="path")
@every_family()
def test_the_trainer_takes_the_path_that_check_names(family, tmp_path, record_property):
    base = checkpoint(family, tmp_path / "base")
    report, learner = report_on(base), learner_for(base)
    model, attention = learner.policy.model, report["attention"]
    assert report["architecture"] == f"{type(learner.pretrained).__name__}, which runs packed" and model.packs

    def layers(kind):
        return sum(map(int, re.findall(rf"{kind} in (\d+) of", attention)))

    shapes = model.attention_shapes
    assert layers("full") == sum(not shape.window for shape in shapes)
    assert layers("a window of 8 tokens") == sum(bool(shape.window) for shape in shapes)
    assert layers("linear") == len(model.linear_attention.shapes)
    assert ("soft cap" in attention) == any(shape.soft_cap for shape in shapes)
    assert ("sinks" in attention) == any(shape.has_sinks for shape in shapes)
    routers = model.routers
    experts = f"{routers.experts} in each of {routers.layers} layers, multiplied as a group"
    assert report.get("experts") == (experts if GROUPED in learner.kernels else None)
    assert ("has no preprocessor_config.json" in report.get("images", "")) == ZOO[family].has_towers
    assert ("images" in report) == ZOO[family].has_towers
    assert report["engine"] == "torch"

    kinds = [kind for kind in ("window", "linear", "latent", "soft cap", "sinks") if kind in attention]
    record_property("cell", ", ".join([*(kinds or ["full"]), *(["experts"] if routers.layers else [])]))


@pytest.mark.parametrize(
    ("kind", "shape", "reason"),
    [
        ("bloom", {"num_key_value_heads": None, "head_dim": None}, "attention interface"),
        ("mamba", {}, "layers"),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 32}, "layers cannot be kept apart"),
    ],
)
def test_check_says_why_a_model_runs_one_sequence_at_a_time(tmp_path, kind, shape, reason):
    model = make_model(tmp_path / "model", kind, **shape)
    assert re.search(f"one sequence at a time.*because.*{reason}", report_on(model)["architecture"])
    assert not learner_for(model).policy.model.packs


def test_check_refuses_an_encoder_as_the_trainer_does_and_takes_its_decoder(tmp_path):
    shape = {"num_key_value_heads": None, "head_dim": None}
    with pytest.raises(UserError, match="see the ones after them"):
        report_on(make_model(tmp_path / "encoder", "bert", **shape))
    decoder = make_model(tmp_path / "decoder", "bert", is_decoder=True, **shape)
    assert ("runs packed" in report_on(decoder)["architecture"]) == learner_for(decoder).policy.model.packs


def test_check_names_what_vllm_is_given_for_the_model_but_not_what_the_user_has_set(tmp_path):
    base = checkpoint("qwen3_5", tmp_path / "base")
    on_cpu = report_on(base, engine="vllm")["engine"]
    assert "enable_prefix_caching=False" in on_cpu and "dtype=bfloat16" in on_cpu
    assert "prefix_caching" not in report_on(base, on_gpu=True, engine="vllm")["engine"]
    assert (
        "prefix_caching"
        not in report_on(base, engine="vllm", vllm={"enable_chunked_prefill": True})["engine"]
    )
    assert "dtype" not in report_on(base, engine="vllm", vllm={"dtype": "float16"})["engine"]
    assert report_on(checkpoint("llama", tmp_path / "llama"), engine="vllm")["engine"] == "vllm"


def test_check_refuses_images_for_a_checkpoint_without_its_tower(tmp_path):
    base = vision.checkpoint("qwen2_5_vl", tmp_path / "base")
    config = learner_config(base)
    assert "can read them" in report_on(base)["images"]
    edit_tensors(base, {name: None for name in tensor_shapes(base) if "visual" in name})
    assert "lacks tensors of model.visual" in report_on(base)["images"]
    with pytest.raises(UserError, match=r"the data has images.*lacks tensors of model\.visual"):
        model_lines(config, base, on_gpu=False, data_has_images=True)
    with pytest.raises(UserError, match="train_tower is set"):
        model_lines(config.model_copy(update={"images": ImagesConfig(train_tower=True)}), base, on_gpu=False)


def test_the_command_prints_the_path(run):
    report = Call("check", run.config, f"model={checkpoint('gpt_oss', run.home / 'model')}").succeed()
    assert (
        "architecture: GptOssForCausalLM, which runs packed\n"
        "attention: full in 2 of 4 layers, a window of 8 tokens in 2 of 4 layers, with sinks\n"
        "experts: 4 in each of 4 layers, multiplied as a group\n"
        "engine: torch\n"
    ) in report

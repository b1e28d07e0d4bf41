"""What `dtype: auto` stands for."""

import json

import pytest

from areal_bus.models import precision
from areal_bus.models.precision import precision_for_run
from areal_bus.store.folder import RunFolder


@pytest.mark.parametrize(
    ("cpuinfo", "is_faster"),
    [
        ("vendor_id : AuthenticAMD\nflags : avx2 avx512f avx512_bf16", True),
        ("vendor_id : AuthenticAMD\nflags : avx2", False),
        ("vendor_id : GenuineIntel\nflags : avx512f avx512_bf16", False),
        ("vendor_id : GenuineIntel\nflags : avx512f avx512_bf16 amx_bf16", True),
    ],
)
def test_auto_takes_bf16_for_a_wide_model_on_cores_that_are_faster_in_it(
    cpuinfo, is_faster, tmp_path, monkeypatch
):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    ask = precision.cores_are_faster_in_bf16
    monkeypatch.setattr(precision, "cores_are_faster_in_bf16", lambda: ask(tmp_path / "cpuinfo"))
    for width in (64, 576):
        (folder := tmp_path / str(width)).mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": width}))
        assert precision.cpu_precision(folder) == ("bfloat16" if is_faster and width > 64 else "float32")


@pytest.mark.parametrize(("published", "loaded"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_nested_config_does_not_decide_the_precision(tmp_path, published, loaded):
    (version := RunFolder(tmp_path).weights(3)).mkdir(parents=True)
    (version / "config.json").write_text(json.dumps({"dtype": published, "text_config": {"dtype": loaded}}))
    assert precision_for_run("auto", RunFolder(tmp_path)) == published

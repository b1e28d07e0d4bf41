"""Configs and overrides: what is understood, and what each mistake is told."""

import re

import pytest

from areal_bus import UserError, load_config
from areal_bus.config.render import changes


def test_a_config_pasted_with_a_fence_tabs_and_no_break_spaces_loads(tmp_path):
    (tmp_path / "a.yaml").write_text("```yaml\nmodel:\xa0a/b\ndata:\n\ttrain: /t.jsonl\n```\n")
    config = load_config(tmp_path / "a.yaml")
    assert (config.model, config.data.train) == ("a/b", "/t.jsonl")


def test_overrides_keep_text_as_typed_and_convert_the_rest(tmp_path):
    odd = f"{tmp_path}/a: b #1 $x='y'"
    overrides = [
        f"output={odd}",
        "train.lr=3e-5",
        "staleness.max=null",
        "keep.weights=all",
        "eval={samples: 4}",
    ]
    overrides += ["generator.vllm.enforce_eager=true", "data.eval.a=/a.jsonl", "train.betas=[0.9, 0.95]"]
    config = load_config("quickstart", overrides)
    assert (config.output, config.train.lr, config.train.betas) == (odd, 3e-5, (0.9, 0.95))
    assert (config.staleness.max, config.keep.weights, config.eval.samples) == (None, "all", 4)
    assert config.generator.vllm == {"enforce_eager": True} and config.data.eval_sets == {"a": "/a.jsonl"}


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.stepz=3", 'unknown setting "train.stepz". Did you mean "train.steps"?'),
        ("trian.lr=1", 'Did you mean "train.lr"?'),
        ("group_size=3", 'Did you mean "rollout.group_size"?'),
        ("train.steps=0", "train.steps is '0', but should be greater than 0"),
        ("train.lr=nan", "train.lr is 'nan'"),
        ("staleness.stragglers=skip", "'wait', 'drop' or 'keep'"),
        ("keep.weights=some", "or should be 'all'"),
        ("train=3", "train is a section"),
        ("steps", "Write key=value"),
        ("rollout.group_size=256", "generator.max_concurrent is 128"),
        ("buffer.size=3", "must hold a batch"),
    ],
)
def test_a_bad_setting_is_named(override, words):
    with pytest.raises(UserError, match=re.escape(words)):
        load_config("quickstart", [override])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model: a\nmodel: b\n", 'line 2: not valid YAML: "model" is given twice'),
        ("model: a\n\tdata: b\n", "line 2: not valid YAML"),
        ("model: a\n", "data.train is not set"),
        ("model: a\ndata: {train: b}\ntrain: {steps: yes}\n", "not true or false"),
        ("", "not a mapping"),
        pytest.param("model: " + "[" * 9999, "limit of 32 levels", id="deep", marks=pytest.mark.slow),
        pytest.param("#" * (2 << 20), "limit of 1048576 characters", id="long"),
        pytest.param("a: &a [*a, *a]", "limit of 100000 values", id="endless"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "limit of 100000 values",
            id="aliases",
        ),
    ],
)
def test_a_bad_config_file_is_explained(text, words, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(words)):
        load_config(tmp_path / "bad.yaml")


def test_a_section_within_a_section_merges_and_is_named_in_full():
    kept = load_config(
        "quickstart", ["keep.checkpoints.last=5", "keep.checkpoints={every: 10}"]
    ).keep.checkpoints
    every = load_config("quickstart", ["keep.checkpoints.every=2"])
    assert list(changes(load_config("quickstart"), every)) == ["keep.checkpoints.every"]
    assert (kept.last, kept.every, kept.best) == (5, 10, 1)
    with pytest.raises(UserError, match=r"keep\.checkpoints\.last is '0', but should be greater than 0\.$"):
        load_config("quickstart", ["keep.checkpoints.last=0", "keep.checkpoints.best=x"])

"""Configs and data files: what is understood, and what each mistake is told."""

import json
import re
import shutil

import pytest

from areal_bus import UserError, load_config
from areal_bus.config.load import recipes
from areal_bus.data.sources.builtin import word_problems
from tests.support.runs import write_rows

ROWS = [{"question": "Café: 1 + 1?", "answer": "2"}, {"question": "2 + 2?", "answer": "4"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize("recipe", recipes())
def test_init_prints_a_config_that_loads_as_the_recipe_does(recipe, command, tmp_path):
    text = command("init", recipe).succeed()
    (tmp_path / "mine.yaml").write_text(text)
    assert load_config(tmp_path / "mine.yaml") == load_config(recipe)
    assert "# None" not in text and "# Groups in a batch.\n  batch_size:" in text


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
        pytest.param("model: " + "[" * 9999, "limit of 32 levels", id="deep"),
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


def test_no_built_in_calculation_is_in_both_splits():
    def calculations(split):
        return {(*sorted(re.findall(r"\d+", row["question"])), row["answer"]) for row in word_problems(split)}

    assert len(calculations("test")) > 40 and not calculations("test") & calculations("train")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.batchsize=2", '"train.batch_size"'),
        ("data.train=absent.jsonl", "absent.jsonl: no such file"),
        ("data.eval=absent.jsonl", "absent.jsonl: no such file"),
        ("data.train=bad.jsonl", "bad.jsonl, line 3"),
        ("rollout.workflow=retrie", "single_turn, retry, python_tool"),
        ("reward.function=absent_module:f", 'no module "absent_module"'),
        ("model=./absent", "no such folder"),
        ("model=nobody/absent", "hub did not provide it"),
        ("model=.", "no readable config.json"),
        ("model=torn", "damaged or cut short"),
        ("reward.function=absent.py:f", "absent.py: no such file"),
        ("reward.function=maths", "auto, math, code, FILE.py:NAME"),
        ("rollout.max_new_tokens=5000", "holds 2048 tokens"),
        ("output=mine", "holds final but no run"),
    ],
)
def test_train_refuses_a_mistake_before_it_starts_anything(
    run, command, tmp_path, tiny_model, override, words
):
    (tmp_path / "bad.jsonl").write_text(CLEAN + "{oops\n")
    (tmp_path / "mine" / "final").mkdir(parents=True)
    shutil.copytree(tiny_model, tmp_path / "torn")
    (tmp_path / "torn" / "model.safetensors").write_bytes(
        (tiny_model / "model.safetensors").read_bytes()[:-9]
    )
    assert words in command("train", run.config, override).refuse()
    assert not run.folder.path.exists()


def test_check_tries_the_reward_and_estimates_without_starting_a_run(run, command):
    report = command(
        "check", run.config, "reward.function=math", "data.train=builtin:word_problems/train"
    ).succeed()
    assert all(words in report for words in ("2000 tasks", "score 1.00", "trainer memory", "disk"))
    assert not run.folder.path.exists()
    write_rows(run.data, [{"question": "a", "grading": "plain"}])
    assert "no answers of their own" in command("check", run.config).succeed()
    write_rows(run.data, [{"question": "a", "grading": "raise"}])
    assert "cannot be graded" in command("check", run.config).refuse()

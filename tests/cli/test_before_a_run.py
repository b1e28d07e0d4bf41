"""What `init`, `data`, `check` and `train` say about a config and its data before a run starts."""

import shutil

import pytest

from areal_bus import extensions, load_config
from areal_bus.config.load import recipes
from tests.support.data_files import EXPECTED, LINES, TABLE, save
from tests.support.runs import read_rows, write_rows


@pytest.mark.parametrize("recipe", recipes())
def test_init_prints_a_config_that_loads_as_the_recipe_does(recipe, call, tmp_path):
    text = call("init", recipe).out
    (tmp_path / "mine.yaml").write_text(text)
    assert load_config(tmp_path / "mine.yaml") == load_config(recipe)
    assert "# None" not in text and "# Groups in a batch.\n  batch_size:" in text


def test_the_data_command_prints_each_task(call, tmp_path):
    assert read_rows(call("data", save(tmp_path / "a.csv", TABLE)).out) == EXPECTED


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.batchsize=2", '"train.batch_size"'),
        ("data.train=absent.jsonl", "absent.jsonl: no such file"),
        ("data.eval=absent.jsonl", "absent.jsonl: no such file"),
        ("data.train=bad.jsonl", "bad.jsonl, line 3"),
        ("rollout.workflow=retrie", ", ".join(extensions.names("workflow"))),
        ("reward.function=absent_module:f", 'no module "absent_module"'),
        ("model=./absent", "no such folder"),
        ("model=nobody/absent", "hub did not provide it"),
        ("model=.", "no readable config.json"),
        ("model=torn", "damaged or cut short"),
        ("reward.function=absent.py:f", "absent.py: no such file"),
        ("reward.function=maths", "auto, math, code, judge, classifier, FILE.py:NAME"),
        ("rollout.max_new_tokens=5000", "holds 2048 tokens"),
        ("output=mine", "holds final but no run"),
    ],
)
def test_train_refuses_a_mistake_before_it_starts_anything(run, call, tmp_path, tiny_model, override, words):
    (tmp_path / "bad.jsonl").write_text(LINES + "{oops\n")
    (tmp_path / "mine" / "final").mkdir(parents=True)
    shutil.copytree(tiny_model, tmp_path / "torn")
    (tmp_path / "torn" / "model.safetensors").write_bytes(
        (tiny_model / "model.safetensors").read_bytes()[:-9]
    )
    assert words in call("train", run.config, override, status=2).err
    assert not run.folder.path.exists()


def test_check_tries_the_reward_and_estimates_without_starting_a_run(run, call):
    report = call("check", run.config, "reward.function=math", "data.train=builtin:word_problems/train").out
    assert all(words in report for words in ("2000 tasks", "score 1.00", "trainer memory", "disk"))
    assert not run.folder.path.exists()
    write_rows(run.data, [{"question": "a", "grading": "plain"}])
    assert "no references" in call("check", run.config).out
    write_rows(run.data, [{"question": "a", "grading": "raise"}])
    assert "cannot be graded" in call("check", run.config, status=2).err


@pytest.mark.parametrize(("top_p", "size"), [(1, "12.0 GB"), (0.9, "16.0 GB")])
def test_the_disk_estimate_counts_the_nucleus_sizes(run, call, top_p, size):
    a_billion_tokens = "train.steps=5000", "train.batch_size=1000", "rollout.max_new_tokens=50"
    report = call("check", run.config, *a_billion_tokens, "keep.weights=1", f"rollout.top_p={top_p}").out
    assert f"disk: about {size}" in report

import re

import pytest
from structlog.testing import capture_logs

from areal_bus.config.load import load_config, read_config
from areal_bus.config.render import changes, commented
from areal_bus.config.schema import Config
from areal_bus.config.source_configs import changed_sources
from areal_bus.errors import UserError

MIX = """
model: m
reward: {timeout_s: 7, judge: {url: "http://localhost:1/v1", model: j, rubric: General}}
data:
  system_prompt: Be brief.
  train:
    math: a.jsonl
    chat:
      path: [b.jsonl, c.jsonl]
      weight: {100: 1, 0: 0}
      system_prompt: null
      prompt_template: "Put {prompt} in \\boxed{}"
      reward: {function: judge, judge: {rubric: {file: rubric.md}, request: {temperature: 0}}}
      workflow: own.py:play
    2024: {path: d.jsonl, answer_key: 1.10, reward: {judge: 0.5, own.py:f: 2}}
  eval:
    chat: e.jsonl
    math: {path: f.jsonl, reward: math}
    other: g.jsonl
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mix.yaml").write_text(MIX)
    (tmp_path / "rubric.md").write_text("Polite?")
    return lambda *overrides: load_config("mix.yaml", overrides)


def test_a_source_has_its_own_settings_and_inherits_the_rest(load, tmp_path):
    config = load()
    math, chat, third = map(config.for_source, ("math", "chat", "2024"))
    assert config.for_source("") is config
    assert config.data.mix == {"math": [(0, 1)], "chat": [(0, 0), (100, 1)], "2024": [(0, 1)]}
    assert (math.data.train, math.data.system_prompt) == (f"{tmp_path}/a.jsonl", "Be brief.")
    assert (math.reward, math.rollout) == (config.reward, config.rollout)
    assert (chat.data.system_prompt, chat.data.prompt_template) == (None, r"Put {prompt} in \boxed{}")
    judge = chat.reward.judge
    assert (judge.rubric, judge.model, judge.request) == ("Polite?", "j", {"temperature": 0})
    assert (chat.reward.timeout_s, chat.rollout.workflow) == (7, f"{tmp_path}/own.py:play")
    assert (third.reward.weights, third.data.answer_key) == (
        {"judge": 0.5, f"{tmp_path}/own.py:f": 2},
        "1.10",
    )
    with pytest.raises(UserError, match='no source "code"'):
        config.for_source("code")


def test_an_evaluation_set_inherits_from_the_source_with_its_name(load):
    config = load("data.train.math.prompt_template=Q: {prompt}")
    assert list(map(config.data.source_of_eval_set, config.data.eval_sets)) == ["chat", "eval/math", ""]
    own = config.source_configs["eval/math"]
    assert (own.data.prompt_template, own.reward.function) == ("Q: {prompt}", "math")
    assert config.for_source("math").reward.function == "auto"
    assert "" in config.configs_in_use and "" not in load("data.eval.other=null").configs_in_use


def test_a_sources_workflow_takes_the_place_of_the_command(load):
    config = load("rollout.command=[python, agent.py]")
    assert config.for_source("math").rollout.command and not config.for_source("chat").rollout.command


def test_an_override_changes_one_setting_of_a_source_and_keeps_the_others(load):
    config = load(
        *("data.train.math.weight=2", "data.train.math.prompt_template={prompt}: go", "data.train.2024=null"),
        *("data.train.chat.reward=math", "data.train.chat.reward.judge.request.seed=3"),
        *(
            "data.train.chat.weight.50=4",
            "data.train.math.prefill=true",
            "data.train.math.reward.timeout_s=3",
        ),
    )
    assert config.data.train["math"] == {
        "path": load().data.train["math"],
        "weight": 2,
        "prompt_template": "{prompt}: go",
        "prefill": True,
        "reward": {"timeout_s": 3},
    }
    assert config.data.mix == {"math": [(0, 2)], "chat": [(0, 0), (50, 4), (100, 1)]}
    reward = config.for_source("chat").reward
    assert (reward.function, reward.judge.request) == ("math", {"temperature": 0, "seed": 3})


def test_a_mix_that_replaces_a_plain_path_on_the_command_line_says_so(load):
    with capture_logs() as logs:
        assert list(load("data.train=plain.jsonl", "data.train.new=n.jsonl").data.mix) == ["new"]
    assert "starts a mix without plain.jsonl" in logs[0]["event"]


def test_removing_a_source_that_is_not_there_says_so(load):
    with capture_logs() as logs:
        assert list(load("data.train.chat=null", "data.train.mth=null").data.mix) == ["math", "2024"]
    assert [log["event"] for log in logs] == [
        "data.train.mth=null removes nothing. The names there are: math, chat, 2024."
    ]


def test_evaluation_sets_may_be_called_like_a_sources_settings(load, tmp_path):
    config = load("data.eval={path: p, weight: [w]}", "data.eval.reward=007")
    expected = {"path": f"{tmp_path}/p", "weight": [f"{tmp_path}/w"], "reward": f"{tmp_path}/007"}
    assert config.data.eval == config.data.eval_sets == expected


def test_an_including_file_replaces_a_schedule_or_a_sum_and_merges_the_rest(load, tmp_path):
    sources = "{math: {weight: 5}, chat: {weight: {7: 1}}, 2024: {reward: {math: 1}}}"
    (tmp_path / "own.yaml").write_text(f"include: mix.yaml\ndata: {{train: {sources}}}")
    config = load_config("own.yaml")
    assert config.data.mix == {"math": [(0, 5)], "chat": [(7, 1)], "2024": [(0, 1)]}
    assert config.data.train_sets == load().data.train_sets
    assert config.for_source("2024").reward.weights == {"math": 1}


def test_a_mix_reads_back_equal_from_its_saved_config_and_from_json(load, tmp_path):
    config = load("data.train.math.weight=1e-3", "data.train.math.max_turns=${train.steps}")
    (tmp_path / "saved.yaml").write_text(commented(config))
    assert read_config("saved.yaml") == load_config("saved.yaml") == config == load_config(config)
    assert Config.model_validate_json(config.model_dump_json()) == config
    assert config.for_source("math").rollout.max_turns == 100


def test_only_the_controller_needs_to_know_of_new_weights_or_paths(load):
    reweighted = load("data.train.math.weight=2", "data.train.2024.path=moved.jsonl")
    assert changes(load(), reweighted)["data.train.math.weight"] == (1, 2)
    assert changed_sources(load(), reweighted) == []
    assert changed_sources(load(), load("data.train.chat.reward=math")) == ["the source chat"]
    assert changed_sources(load(), load("data.train.new=n.jsonl")) == ["the source new"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train.math.weight=-1", "data.train.math.weight is '-1', but a weight is a number from 0"),
        ("data.train.math.weight=nan", "but a weight is a number"),
        ("data.train.math.weight=[1, 2]", "but a weight is a number"),
        ("data.train.math.weight={}", "but a weight is a number"),
        ("data.train.math={path: a, weight: true}", "but a weight is a number"),
        ("data.train.math.weight={0: 1, 9: -1}", "data.train.math.weight at step 9 is"),
        ("data.train.math.weight={-1: 1}", 'has the step "-1", but steps are whole numbers'),
        ("data.train.math.weight={0.5: 1}", 'has the step "0.5"'),
        ("data.train.math.weight={1: 1, 01: 2}", "gives a step twice"),
        ("data.train={a: {path: a, weight: 0}}", "every weight in data.train is 0 at step 1"),
        ("data.train={a: {path: a, weight: {0: 1, 9: 0}}}", "every weight in data.train is 0 at step 9"),
        ("data.train={}", "data.train has 0 sources"),
        ("data.train={path: a, weight: 2}", "needs a name for each source"),
        ("data.train={a.jsonl: 3}", 'a source called "a.jsonl"'),
        ("data.train={a/b: c}", 'a source called "a/b"'),
        ("data.train={math: 3}", "data.train.math is 3, but should be a path"),
        ("data.train.mth.weight=2", "data.train.mth.path is not set"),
        ("data.train.math.path=[]", "data.train.math.path is [], but"),
        ("data.train.math=[]", "data.train.math.path is [], but"),
        ("data.train.math.wieght=2", 'unknown setting "wieght". Use data.train.math.weight'),
        (
            "data.train.math.bad_rows=drop",
            "data.train.math.bad_rows is 'drop', but should be 'refuse' or 'skip'",
        ),
        ("data.train.math.workflow=null", "data.train.math.workflow is None, but"),
        ("data.train.math.reward={functon: math}", "Use data.train.math.reward.function"),
        ("data.train.math.reward.judge.rubrik=x", "Use data.train.math.reward.judge.rubric"),
        ("data.train.math.reward=[]", "data.train.math.reward.function is [], but"),
        ("data.train.math.reward.workers=2", "data.train.math.reward.workers cannot differ by source"),
        ("data.eval.chat.weight=2", 'data.eval.chat has the unknown setting "weight"'),
        ("data.eval.chat.shuffle=false", 'data.eval.chat has the unknown setting "shuffle"'),
        ("data.train.math.max_new_tokens=9", "cannot differ by source. Set rollout.max_new_tokens"),
        ("data.train.math.response_key=reply", "data.train.math.response_key would have no effect"),
        ("data.eval.other.response_key=reply", "data.eval.other.response_key would have no effect"),
        ("data.train=[{path: a, weight: 2}]", "data.train needs a name for each source"),
    ],
)
def test_a_mistake_in_a_source_is_named(load, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(override)

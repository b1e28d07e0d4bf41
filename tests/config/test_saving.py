"""A config means the same after any number of saves and loads."""

import json
import os
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

import areal_bus
from areal_bus import Config, UserError, api, load_config
from areal_bus.config.load import read_config
from areal_bus.config.render import changes, commented
from areal_bus.controller.resuming import changed_settings
from areal_bus.launch.shell import Shell
from tests.config.helpers import LEAST, load, write
from tests.support.processes import Call

REWARDS = LEAST + "reward: {function: {r.py:solved: 1, r.py:format_ok: 0.1}}\n"
LOOKALIKES = "1e5 -1e5 +1.e5 .5 1.10 0x1f 0o7 007 1_000 24:00:00 2024-07-26 .inf yes No null ~ = << --- ..."
SYNTAX = r"""${seed} ${train.lr} ${HOME} $ { } [ ] , : # ? - ' " \ \boxed \n !!str & * % @ | > ```"""
AWKWARD = [
    *LOOKALIKES.split(),
    *SYNTAX.split(),
    *("\n", "\r\n", "\t", " ", ": ", "\b", "\f", "\x1b", "\x85", "\xa0", "\u2028", "\ufeff", "\n" * 200),
    *("eq", "imes", "ho", "oxed", "u", "é", "π", "数", "😀", "math", "r.py:f", "env", "include"),
]
TEXT = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), min_size=1, max_size=4).map("".join)
SIMPLE = {
    str: TEXT,
    int: st.integers(1, 200) | st.integers(0, 1 << 62),
    float: st.floats(0, 1) | st.floats(allow_nan=False, allow_infinity=False),
    bool: st.booleans(),
    NoneType: st.none(),
}
SIMPLE[Any] = st.recursive(
    st.one_of(*SIMPLE.values()), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=4
)


def values_of(annotation):
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return values_of(inner[0])
    if origin is Literal:
        return st.sampled_from(inner)
    if origin in (Union, UnionType):
        return st.one_of(*map(values_of, inner))
    if origin is tuple:
        return st.tuples(*map(values_of, inner))
    if origin is list:
        return st.lists(values_of(inner[0]), max_size=3)
    if origin is dict:
        return st.dictionaries(
            st.sampled_from(["z", "env", "on", "A"]) | TEXT, values_of(inner[1]), max_size=3
        )
    return SIMPLE[annotation]


FILLED = TEXT.filter(bool)
WEIGHT = st.floats(0.001, 1e6)
REWARD = st.sampled_from(["math", "judge", "r.py:f"])
SOURCE = st.fixed_dictionaries(
    {"path": FILLED | st.lists(FILLED, min_size=1, max_size=2)},
    optional={
        "system_prompt": st.none() | FILLED,
        "workflow": st.sampled_from(["retry", "w.py:play"]),
        "max_turns": st.integers(1, 9),
        "reward": REWARD
        | st.dictionaries(REWARD, WEIGHT, min_size=1)
        | st.fixed_dictionaries({"function": REWARD, "judge": st.fixed_dictionaries({"rubric": FILLED})}),
    },
)
WEIGHTED = st.builds(
    lambda source, weight: source | {"weight": weight},
    SOURCE,
    WEIGHT | st.dictionaries(st.integers(0, 200), WEIGHT, min_size=1, max_size=3),
)
NAMES = st.sampled_from(["z", "on", "007", "1e5", "null", "数"])
# Values of their types are hardly ever valid, so these are offered too.
WELL_FORMED = {
    "data.train": st.dictionaries(NAMES, WEIGHTED | SOURCE, min_size=1, max_size=3),
    "data.eval": st.dictionaries(NAMES, SOURCE, min_size=1, max_size=2),
    "reward.judge.url": st.sampled_from(["http://[::1]:8000/v1", "https://a.example/v1?api-version=1.10"]),
    "reward.judge.api_key_env": st.sampled_from(["ON", "null", "JUDGE_KEY"]),
    "reward.judge.scale": st.sampled_from([(1, 5), (-1e-5, 1e5)]),
    "reward.classifier.device": st.just("cuda:1"),
}


def every_setting(section=Config, path=()):
    for name, field in section.model_fields.items():
        place = (*path, name)
        if hasattr(field.annotation, "model_fields"):
            yield from every_setting(field.annotation, place)
            continue
        yield place, values_of(field.annotation)
        if ".".join(place) in WELL_FORMED:
            yield place, WELL_FORMED[".".join(place)]


@st.composite
def configs(draw, candidates=tuple(every_setting())):  # noqa: B008
    """Each setting is offered a value, and keeps it if the config is then still valid."""
    config = Config(model="m", output="o", data={"train": "t"})
    for (*section, name), values in candidates:
        offered = config.model_dump()
        reduce(dict.get, section, offered)[name] = draw(values)
        with suppress(ValidationError, UserError):
            config = Config.model_validate(offered)
    return config


def seeded(examples):
    thorough = bool(os.environ.get("THOROUGH"))
    return settings(
        max_examples=examples * (20 if thorough else 1),
        derandomize=not thorough,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.slow
@seeded(20)
@given(configs())
def test_any_config_is_the_same_after_saving_and_after_the_bus(config):
    """Compared as JSON text, in which order counts and 1 is neither 1.0 nor true."""
    assert config.data.mix and config.reward.judge.url, "the generator should reach these settings"
    exactly, saved = config.model_dump_json(), commented(config)
    assert read_config(write("saved.yaml", saved)).model_dump_json() == exactly
    assert json.dumps(yaml.safe_load(saved)) == json.dumps(json.loads(exactly))
    assert Config.model_validate_json(exactly).model_dump_json() == exactly
    try:
        absolute = load_config(config)
    except UserError as error:
        assert any(words in str(error) for words in ("as a path", "the same function", "rubric: cannot read"))
    else:
        assert load_config(absolute).model_dump_json() == absolute.model_dump_json()


@pytest.mark.slow
@seeded(20)
@given(st.lists(TEXT, min_size=15, max_size=15))
def test_any_text_is_the_same_after_saving_as_a_key_and_as_a_value(texts):
    data = {"train": "/t.jsonl", "chat_template_args": {text: [text] for text in texts}}
    config = Config(model="/m", output="/o", data=data, cluster={"setup": texts})
    for again in (load_config(write("saved.yaml", commented(config))), load_config(config)):
        assert again.model_dump_json() == config.model_dump_json()


def saved_by_init(monkeypatch):
    return Call("init", "mine.yaml").succeed()


def saved_by_train(monkeypatch):
    saved = []

    def keep_the_file(command):
        saved.append(Path(command[-1]).read_text())
        raise InterruptedError

    monkeypatch.setattr(api, "_run", keep_the_file)
    with pytest.raises(InterruptedError):
        areal_bus.train("mine.yaml")
    return saved[0]


def saved_by_launch(monkeypatch):
    shell = Shell(load_config("mine.yaml"))
    shell.write({})
    return (shell.files / "config.yaml").read_text()


@pytest.mark.parametrize("save", [saved_by_init, saved_by_train, saved_by_launch])
def test_the_first_reward_stays_first(save, monkeypatch):
    write("mine.yaml", REWARDS)
    assert [spec.rpartition(":")[2] for spec in load(save(monkeypatch)).reward.weights] == [
        "solved",
        "format_ok",
    ]


def test_another_order_of_rewards_is_a_changed_setting_and_of_variables_is_not():
    config = load(REWARDS, "cluster.env={B: 1, A: 2}")
    write("runs/mine/config.yaml", commented(config))
    assert not changed_settings(config)
    reordered = load(
        REWARDS, "reward.function={r.py:format_ok: 0.1, r.py:solved: 1}", "cluster.env={A: 2, B: 1}"
    )
    assert list(changes(config, reordered)) == ["reward.function"]
    assert "reward.function changes" in changed_settings(reordered)[0]


def test_paths_lead_to_the_same_places_from_another_folder(monkeypatch):
    write("elsewhere/real.py", "")
    Path("linked.py").symlink_to("elsewhere/real.py")
    paths = ["data.train=[t.jsonl, d/*.csv]", "data.eval.b=../e.csv", "reward.function=[linked:f, r.py:g]"]
    config = load(LEAST, "model=elsewhere", *paths)
    monkeypatch.chdir("elsewhere")
    assert load(commented(config)) == config


def test_the_controller_and_the_workers_hold_the_same_arguments():
    config = load(LEAST + "  chat_template_args: {date_string: 2024-07-26, names: {0: a}}\n")
    assert config.data.chat_template_args == {"date_string": "2024-07-26", "names": {"0": "a"}}
    assert Config.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("generator.vllm.limit=.inf", "finite numbers"),
        ("generator.vllm.names=!!set {a, b}", "should hold only"),
        ("reward.function={r.py:f: 1, ./r.py:f: 2}", "the same function"),
    ],
)
def test_what_saving_would_change_is_refused(override, words):
    with pytest.raises(UserError, match=words):
        load(LEAST, override)

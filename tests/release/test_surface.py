"""Every name in surface.json still works. Later versions may add to it, and never take away."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import areal_bus

# The only internal modules that today's tests in this folder import. Change these lines when they move.
from areal_bus.bus.codec import EVENT_TYPES
from areal_bus.cli.app import app
from areal_bus.records import Activity, Bottleneck, Fate, Role, State
from tests.release import describe

ROOT = Path(__file__).parents[2]
RELEASE = json.loads(describe.SURFACE.read_text())
WORDS = {"Fate": Fate, "State": State, "Role": Role, "Activity": Activity, "Bottleneck": Bottleneck}


def settings_with(overrides):
    return describe.settings(areal_bus.load_config(describe.LEAST_SETTINGS, overrides))


def assert_takes_as_much(today, released, where):
    for aspect in ("takes_a_value", "default"):
        assert today[aspect] == released[aspect], where
    assert released["required"] or not today["required"], where
    assert today["repeats"] or not released["repeats"], where
    assert released["variable"] in (None, today["variable"]), where
    if today["choices"]:
        assert released["choices"] and set(released["choices"]) <= set(today["choices"]), where


@pytest.mark.parametrize("name", RELEASE["commands"])
def test_a_command_takes_the_same_arguments_and_flags_and_requires_no_more(name):
    released, today = RELEASE["commands"][name], describe.commands(app)[name]
    assert len(today["arguments"]) >= len(released["arguments"])
    for position, argument in enumerate(released["arguments"]):
        assert_takes_as_much(today["arguments"][position], argument, f"argument {position + 1}")
    assert today["flags"].keys() >= released["flags"].keys()
    for flag, option in released["flags"].items():
        assert_takes_as_much(today["flags"][flag], option, flag)
    added = today["arguments"][len(released["arguments"]) :]
    added += [option for flag, option in today["flags"].items() if flag not in released["flags"]]
    assert not any(parameter["required"] for parameter in added)


@pytest.mark.slow
@pytest.mark.parametrize("script", RELEASE["scripts"])
def test_a_script_in_tools_is_still_its_command(script):
    shown = subprocess.run([sys.executable, ROOT / script, "--help"], capture_output=True, text=True)
    assert f"areal-bus {Path(script).stem}" in shown.stdout, shown.stderr


def test_every_setting_has_the_same_default():
    today = settings_with([])
    assert {key: today.get(key, "removed") for key in RELEASE["defaults"]} == RELEASE["defaults"]


def test_every_form_and_choice_of_a_setting_is_read_as_the_same_value():
    for key, released in RELEASE["overrides"].items():
        assert {overrides: settings_with(overrides.split("; "))[key] for overrides in released} == released


@pytest.mark.parametrize("preset", RELEASE["presets"])
def test_a_preset_stands_for_the_same_algorithm(preset):
    today = areal_bus.load_config(describe.LEAST_SETTINGS, [f"algorithm.preset={preset}"]).algorithm.resolved
    released = RELEASE["presets"][preset]
    assert {option: getattr(today, option) for option in released} == released


@pytest.mark.parametrize("recipe", RELEASE["recipes"])
def test_a_recipe_loads_by_its_name_and_has_the_same_run_folder(recipe):
    assert Path(areal_bus.load_config(recipe).output) == Path("runs", recipe).resolve()


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASE["data_sets"])
def test_a_built_in_data_set_has_the_same_tasks(name, command):
    """A run that is resumed with other training rows is refused."""
    tasks = command("data", name).succeed().splitlines()
    assert describe.data_set(tasks) == RELEASE["data_sets"][name]


@pytest.mark.parametrize("dotted_name", RELEASE["python"])
def test_a_public_python_name_can_be_used_in_the_same_way(dotted_name):
    class_name, _, name = dotted_name.rpartition(".")
    owner = getattr(areal_bus, class_name) if class_name else areal_bus
    assert name in (describe.public_names(owner) if class_name else areal_bus.__all__)
    assert class_name or hasattr(areal_bus, name)
    released, today = RELEASE["python"][dotted_name], describe.member(owner, name)
    assert today["kind"] == released["kind"]
    positional = [parameter for parameter in released["parameters"] if parameter["kind"] != "KEYWORD_ONLY"]
    assert today["parameters"][: len(positional)] == positional
    assert all(parameter in today["parameters"] for parameter in released["parameters"])
    added = [parameter for parameter in today["parameters"] if parameter not in released["parameters"]]
    assert all(parameter["default"] != "required" for parameter in added)


def test_the_public_errors_keep_their_exit_statuses():
    assert (areal_bus.RunFailed.exit_status, areal_bus.UserError.exit_status) == (1, 2)


@pytest.mark.parametrize("package", RELEASE["packages"])
def test_a_package_is_installed_under_the_same_name(package):
    assert importlib.util.find_spec(package)


@pytest.mark.parametrize("kind", RELEASE["words"])
def test_no_fate_state_role_activity_or_bottleneck_is_renamed(kind):
    assert set(get_args(WORDS[kind])) >= set(RELEASE["words"][kind])


def test_every_event_keeps_its_name_and_the_fields_that_the_tap_shows():
    assert EVENT_TYPES.keys() >= RELEASE["events"].keys()
    for name, fields in RELEASE["events"].items():
        assert EVENT_TYPES[name].model_fields.keys() >= set(fields), name


@pytest.mark.parametrize("variable", RELEASE["variables"])
def test_the_manual_still_offers_an_environment_variable(variable):
    """What each one does is tested beside the feature that reads it."""
    assert any(variable in page.read_text() for page in (ROOT / "docs").rglob("*.md"))

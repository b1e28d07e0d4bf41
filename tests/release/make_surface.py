"""Writes surface.json: every name that the release offered.

    git worktree add ../release 739afa5
    PYTHONPATH=../release python tests/release/make_surface.py

The imports below are the release's. Leave them as they are when today's modules move.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import get_args, get_origin

import describe

import areal_bus
from areal_bus import records
from areal_bus.bus import events
from areal_bus.bus.codec import EVENT_TYPES
from areal_bus.bus.summaries import _BULKY
from areal_bus.cli.app import app
from areal_bus.config.algorithm import PRESETS

CHECKOUT = Path(areal_bus.__file__).parents[1]
MANUAL = "\n".join(path.read_text() for path in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")])
NEVER_IN_THE_TAP = ("AskStatus", "Status", "Settings", "Welcome", "Refused", "Summary", "ReadChunk", "Chunk")
# To try for each of a setting's types. The first that the release accepts is kept.
EXAMPLES = {
    "null": ["null"],
    "integer": ["3", "100"],
    "number": ["0.5", "5.5"],
    "string": ["/srv/mine.py:name"],
    "array": ["[/srv/a.py:b]", "[3]", "[0.5, 0.5]"],
    "object": ["{a: /srv/b}", "{math: 1.0}"],
}
# Values that are named in a setting's description, and not in its type.
BUILT_IN = {
    "algorithm.advantage": ["group", "batch", "leave_one_out", "gae"],
    "algorithm.loss": ["ppo", "cispo"],
    "reward.function": ["auto", "math", "code"],
    "rollout.workflow": ["single_turn", "retry", "python_tool"],
}
# Some settings are refused without one of these.
COMPANIONS = [
    [],
    ["algorithm.preset=staleness_ppo"],
    ["algorithm.preset=dapo"],
    ["lora.rank=2"],
    ["train.lr_decay=linear"],
    ["bus.heartbeat_s=0.1"],
]


def accepted_overrides():
    """For each setting, an override in each of its forms and choices, and the value that it is read as."""
    schema = areal_bus.Config.model_json_schema()
    accepted = {}
    for key in describe.settings(areal_bus.load_config(describe.LEAST_SETTINGS)):
        section, _, name = key.rpartition(".")
        owner = schema["$defs"][schema["properties"][section]["$ref"].split("/")[-1]] if section else schema
        field = owner["properties"][name]
        tries = [[value] for value in BUILT_IN.get(key, [])]
        for form in field.get("anyOf", [field]):
            choices = form.get("enum") or ([form["const"]] if "const" in form else [])
            choices = ["true", "false"] if form["type"] == "boolean" else choices
            tries += [[choice] for choice in choices] or [EXAMPLES[form["type"]]]
        accepted[key] = dict(first_accepted(key, values) for values in tries)
    return accepted


def first_accepted(key, values):
    for value, companions in itertools.product(values, COMPANIONS):
        overrides = [*companions, f"{key}={value}"]
        try:
            config = areal_bus.load_config(describe.LEAST_SETTINGS, overrides)
        except areal_bus.UserError:
            continue
        return "; ".join(overrides), describe.settings(config)[key]
    raise AssertionError(f"{key} accepts none of {values}")


def fields_in_the_tap(event):
    """Numbers, short text and the lengths of lists. The recording has those that the tap works out."""

    def is_shown(annotation):
        return annotation is not bytes and get_origin(annotation) is not dict and not is_record(annotation)

    def is_record(annotation):
        return isinstance(annotation, type) and issubclass(annotation, records.Record)

    fields = event.model_fields.items()
    return [name for name, field in fields if name not in _BULKY and is_shown(field.annotation)]


def python_api():
    api = {}
    for name in areal_bus.__all__:
        api[name] = describe.member(areal_bus, name)
        if isinstance(kind := getattr(areal_bus, name), type):
            api |= {f"{name}.{inner}": describe.member(kind, inner) for inner in describe.public_names(kind)}
    return api


def data_set(name):
    printed = subprocess.check_output([sys.executable, "-m", "areal_bus", "data", name], cwd=CHECKOUT)
    return describe.data_set(printed.splitlines())


def columns(path):
    return sorted({name for line in path.read_text().splitlines() for name in json.loads(line)})


def surface(home):
    finished = home / "runs/finished"
    expected = json.loads((home / "expected.json").read_text())
    imports = re.findall(r"(?:from areal_bus import |areal_bus\.)([A-Za-z]\w*)", MANUAL)
    assert set(imports) <= set(areal_bus.__all__), imports
    return {
        "commands": describe.commands(app),
        "scripts": sorted(set(re.findall(r"`(tools/\w+\.py)`", MANUAL))),
        "packages": sorted(set(re.findall(r"Installed as `(\w+)`", MANUAL))),
        "variables": sorted(set(re.findall(r"`([A-Z]+_[A-Z_]+)[`=]", MANUAL))),
        "recipes": sorted(path.stem for path in CHECKOUT.glob("configs/*.yaml")),
        "data_sets": {
            name: data_set(name) for name in ("builtin:word_problems/train", "builtin:word_problems/test")
        },
        "defaults": describe.settings(areal_bus.load_config(describe.LEAST_SETTINGS)),
        "overrides": accepted_overrides(),
        "presets": {name: preset._asdict() for name, preset in PRESETS.items()},
        "python": python_api(),
        "columns": {
            name: columns(finished / name) for name in ("metrics.jsonl", "eval.jsonl", "activity.jsonl")
        },
        "rollout_keys": list(expected["runs"]["finished"]["rollouts"][0]),
        "status_keys": list(events.Status.model_fields),
        "worker_keys": list(events.WorkerStatus.model_fields),
        "words": {
            name: get_args(getattr(records, name))
            for name in ("Fate", "State", "Role", "Activity", "Bottleneck")
        },
        "events": {
            name: [] if name in NEVER_IN_THE_TAP else fields_in_the_tap(event)
            for name, event in EVENT_TYPES.items()
        },
    }


def as_text(value, depth=0):
    """JSON with one entry a line, so that it can be searched and compared."""
    if not isinstance(value, dict) or (depth >= 2 and len(json.dumps(value)) < 400):
        return json.dumps(value)
    indent = "  " * depth
    lines = [f"{indent}  {json.dumps(name)}: {as_text(inner, depth + 1)}" for name, inner in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        describe.SURFACE.write_text(as_text(surface(describe.unpack(Path(folder)))) + "\n")

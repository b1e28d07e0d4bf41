"""The manual against the code."""

import re
from pathlib import Path

import pytest

from areal_bus.bus.codec import EVENT_TYPES
from areal_bus.config.load import setting_names
from tools.settings_page import page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_configuration_page_is_what_the_schema_gives():
    advice = "run: python -m tools.settings_page > docs/configuration.md"
    assert (ROOT / "docs/configuration.md").read_text() == page(), advice


def test_the_architecture_page_names_every_event():
    assert not EVENT_TYPES.keys() - set(re.findall(r"`(\w+)`", (ROOT / "docs/architecture.md").read_text()))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_each_link_and_each_setting_that_a_page_names_exists(path):
    text, settings = path.read_text(), set(setting_names())
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", text):
        target = path.parent / file if file else path
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
    text = text.partition("## Coming from AReaL or verl")[0]  # which names their settings too
    named = re.findall(r"`((\w+)\.(?!jsonl|py\b)\w+)", text)
    assert not {name for name, section in named if section in settings} - settings


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_each_source_file_that_a_page_names_exists(name):
    named = re.findall(r"`([a-z_]+/[a-z_/]*(?:\.py)?)`", (ROOT / "docs" / name).read_text())
    missing = [path for path in named if not any((top / path).exists() for top in (ROOT, ROOT / "areal_bus"))]
    assert len(named) > 10 and set(missing) <= {"areal_bus/learning/advantages/median.py"}

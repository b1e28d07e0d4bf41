"""Arguments and output that several commands share."""

import json
import sys
from pathlib import Path
from shlex import quote
from typing import Annotated, Any

import typer

from areal_bus.config.load import default_config, load_config
from areal_bus.config.schema import Config
from areal_bus.controller.resuming import changed_settings, is_finished, resume_line
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a recipe's name.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as train.steps=40."),
]
ConfigOption = Annotated[str | None, typer.Option(help="Take settings from this YAML file or recipe.")]


def optional_config(source: str | None, overrides: list[str]) -> Config:
    return load_config(source, overrides) if source else default_config(overrides)


def print_json(row: dict[str, Any]) -> None:
    print(json.dumps(row, default=str))


def print_notes(notes: list[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)


def already_finished(config: Config) -> bool:
    if finished := is_finished(config):
        print(
            f"{config.output} is finished. Raise train.steps to go on, or set another output.",
            file=sys.stderr,
        )
    return finished


def other_folder_warning(source: str, overrides: list[str], config: Config) -> list[str]:
    """The config.yaml of a run folder that was copied or moved still has the old place as its output."""
    path = Path(source).expanduser().resolve()
    folder = RunFolder(path.parent)
    is_chosen = any(override.startswith("output=") for override in overrides)
    if is_chosen or path != folder.config or not folder.holds_a_run() or folder.path == Path(config.output):
        return []
    return [
        f"warning: {source} has the output {config.output}. To resume the run that is beside that file "
        f"instead, add output={quote(str(folder.path))}"
    ]


def resume_lines(config: Config) -> list[str]:
    folder = RunFolder(config.output)
    if not folder.metrics.exists():
        return []
    step = max((row["step"] for row in stored_rows(folder.metrics, ["step"])), default=0)
    checkpoint = max(folder.numbered("checkpoints"), default=0)
    return [resume_line(step, checkpoint), *changed_settings(config)]

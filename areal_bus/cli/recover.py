"""`areal-bus branch` and `areal-bus repair`: going back to an earlier or a sound state."""

from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from areal_bus.cli.arguments import Overrides
from areal_bus.config.load import load_config
from areal_bus.controller import branching
from areal_bus.controller.repairing import Repair
from areal_bus.errors import UserError
from areal_bus.observe.text import printable
from areal_bus.store.damage import Damaged
from areal_bus.store.folder import RunFolder
from areal_bus.store.space import naming_a_full_disk
from areal_bus.system.encoding import from_system

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]


def branch(
    run: Run,
    new: Annotated[str, typer.Argument(metavar="NEW", help="The new run's folder.")],
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        typer.Option(min=0, help="The checkpoint's step, or 0 for the model. Default: the newest."),
    ] = None,
) -> None:
    """Make a new run that goes on from a checkpoint, with its optimizer and its place in the data."""
    parent = RunFolder.existing(run)
    if not parent.config.exists():
        raise Damaged(parent.config, "is missing")
    if any(override.startswith("output=") for override in overrides or []):
        raise UserError(f"{new} is the branch's output, so leave out output=.")
    settings = load_config(parent.config, overrides or [])
    config = settings.model_copy(update={"output": from_system(str(Path(new).expanduser().absolute()))})
    step = branching.branch(parent, config, step)
    more = f" train.steps={2 * step}" if config.train.steps <= step else ""
    print(printable(f"{new} goes on from step {step} of {run}. To train it, with any settings to change:"))
    print(printable(f"  areal-bus train {quote(str(RunFolder(config.output).config))}{more}"))


def repair(run: Run) -> None:
    """Say what is damaged in a run folder, and return it to its newest sound state. Nothing is deleted."""
    folder = RunFolder(Path(run).expanduser())
    if not folder.has_parts_of_a_run():
        fault = "not a run folder" if folder.path.exists() else "no such file or folder"
        raise UserError(f"{run}: {fault}. Give the `output` of a run that has started.")
    with naming_a_full_disk(folder.path):
        Repair(folder, lambda line: print(printable(line), flush=True)).run()

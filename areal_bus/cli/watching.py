"""The commands that look at a run, or end it."""

import json
from typing import Annotated

import typer
import uvloop

from areal_bus.bus.events import AskStatus
from areal_bus.observe import tap as tapping
from areal_bus.observe.rollouts import answer_rows
from areal_bus.observe.status import Target, status_lines, stop_run
from areal_bus.store.folder import RunFolder

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or a controller's tcp://HOST:PORT.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(run: Run, as_json: AsJson = False) -> None:
    """Show a run's state, its workers, and what it waits for."""
    found = uvloop.run(Target.parse(run).ask(AskStatus()))
    print(found.model_dump_json() if as_json else "\n".join(status_lines(found)))


def tap(run: Run, as_json: AsJson = False) -> None:
    """Print a live run's events until it ends."""

    async def show() -> None:
        async for summary in tapping.tap(Target.parse(run)):
            print(tapping.as_json(summary) if as_json else tapping.as_text(summary), flush=True)

    uvloop.run(show())


def stop(
    run: Run, error: Annotated[str | None, typer.Option(help="End it as failed, for this reason.")] = None
) -> None:
    """Checkpoint after the current step, and end every role."""
    print(*status_lines(uvloop.run(stop_run(Target.parse(run), error))), sep="\n")


def rollouts(run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]) -> None:
    """Print the stored answers as JSON Lines."""
    for row in answer_rows(RunFolder.existing(run)):
        print(json.dumps(row))

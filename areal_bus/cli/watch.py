"""`areal-bus status`, `tap`, `report` and `stop`: looking at a run, and ending it."""

import json
from pathlib import Path
from typing import Annotated

import structlog
import typer
import uvloop

from areal_bus.bus.sockets import Address
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import AskStatus
from areal_bus.launch.jobs import call_off_jobs
from areal_bus.observe.dashboard import watch as show_dashboard
from areal_bus.observe.recordings import recorded, replayed
from areal_bus.observe.status import Target, statuses, stored_status
from areal_bus.observe.status_text import status_lines
from areal_bus.observe.stopping import stop_at, stop_in
from areal_bus.observe.tap import live_events
from areal_bus.observe.tap_episodes import with_conversations
from areal_bus.observe.tap_filters import Filter
from areal_bus.observe.tap_lines import Printer
from areal_bus.store.folder import RunFolder

log = structlog.get_logger()
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or a controller's tcp://HOST:PORT.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(
    run: Run,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep a live view until the run ends.")] = False,
) -> None:
    """Show a run's progress and workers. It also says what the run waits for, and which role is slowest."""
    target = Target.parse(run, await_a_start=watch)

    async def show() -> None:
        if not watch:
            found = await target.ask(AskStatus())
            print(json.dumps(found.model_dump()) if as_json else "\n".join(status_lines(found)))
        elif as_json:
            async for found in statuses(target):
                print(json.dumps(found.model_dump()), flush=True)
        else:
            await show_dashboard(statuses(target))

    uvloop.run(show())


def tap(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, tcp://HOST:PORT or a recording.")],
    event: Annotated[
        list[str] | None, typer.Option(help="Only these events, such as StepDone,Score.")
    ] = None,
    role: Annotated[list[str] | None, typer.Option(help="Only events to or from these roles.")] = None,
    group: Annotated[
        str | None, typer.Option(help='Follow one group until it is trained: an id such as g12.0, or "next".')
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Leave out heartbeats, acks and repeats.")] = False,
    answers: Annotated[bool, typer.Option("--answers", help="Show prompts, answers and episodes.")] = False,
    as_json: AsJson = False,
    record: Annotated[Path | None, typer.Option(help="Also write every event to this new file.")] = None,
    speed: Annotated[
        float | None, typer.Option(min=0.001, help="A recording's speed: 1 is real time. Default: no pauses.")
    ] = None,
) -> None:
    """Print the events between a run's processes. It follows a live run, or plays a recording."""
    wanted, printer = Filter(event or [], role or [], group, quiet), Printer(as_json, answers)
    if (path := Path(run).expanduser()).exists() and not path.is_dir():
        events = replayed(path, speed)
    elif speed:
        raise UserError(f"--speed is for a recording, and {run} is not a file.")
    else:
        events = live_events(target := Target.parse(run))
        if answers or record:
            events = with_conversations(events, target)
        if group not in (None, "next"):
            log.info(f"waiting for {group}. If it is over, use --group next, or `areal-bus rollouts`")

    async def show() -> None:
        shown = 0
        async for summary in recorded(events, record) if record else events:
            if wanted.passes(summary):
                printer.show(summary)
                shown += 1
            if wanted.is_exhausted:
                break
        if not shown:
            log.warning("no event passed the filters")

    uvloop.run(show())


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="A run folder, or several to compare.")],
    output: Annotated[
        Path | None, typer.Option(help="Default: report.html or comparison.html, in the first run's folder.")
    ] = None,
) -> None:
    """Write an HTML report on one or more runs. It has curves, a timeline and sample answers."""
    from areal_bus.observe.report.page import write_report  # matplotlib would slow every other command

    folders = [RunFolder.existing(run) for run in runs]
    output = output or folders[0].path / ("report.html" if len(folders) == 1 else "comparison.html")
    write_report(folders, output)
    print(output)


def stop(
    run: Run, error: Annotated[str | None, typer.Option(help="End it as failed, for this reason.")] = None
) -> None:
    """Stop a run after its current step, with a checkpoint."""
    if "://" in run:
        print(*status_lines(uvloop.run(stop_at(Address.parse(run), error))), sep="\n")
        return
    folder = RunFolder(Path(run).expanduser())
    jobs = call_off_jobs(folder)
    for job in jobs:
        log.info(f"SLURM job {job} will not go on with this run. If it is queued, `scancel {job}` removes it")
    was_live = uvloop.run(stop_in(folder, error))
    try:
        print(*status_lines(stored_status(RunFolder.existing(run))), sep="\n")
    except (UserError, RunFailed) as no_status:
        if not was_live and not jobs:
            raise
        log.warning(f"the run is stopped, but has no status to show: {no_status}")

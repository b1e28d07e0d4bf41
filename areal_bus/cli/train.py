"""`areal-bus train` and `areal-bus launch`: starting every role, on this machine or on a cluster."""

import sys
from typing import Annotated, Literal

import typer
import uvloop

from areal_bus.bus.keys import ensure_key
from areal_bus.cli.arguments import (
    ConfigArgument,
    Overrides,
    already_finished,
    other_folder_warning,
    print_notes,
    resume_lines,
)
from areal_bus.cli.check import config_warnings
from areal_bus.cli.fewest_ranks import with_fewest_ranks
from areal_bus.config.load import load_config
from areal_bus.controller.resuming import gather_inputs, prepare_resume
from areal_bus.launch.cluster import plan_cluster
from areal_bus.launch.local import run_locally
from areal_bus.launch.placement import local_plan, set_aside_movable
from areal_bus.launch.slurm import SlurmJob
from areal_bus.launch.tmux import TmuxSession
from areal_bus.observe.progress import Progress, result_lines
from areal_bus.observe.scripts import printable_script
from areal_bus.store.folder import RunFolder
from areal_bus.system.devices import cores, visible_gpus


def train(source: ConfigArgument, overrides: Overrides = None) -> None:
    """Train a model on this machine. Run the same command again to resume."""
    config = load_config(source, overrides or [])
    print_notes(other_folder_warning(source, overrides or [], config))
    folder = RunFolder(config.output)
    folder.require_no_controller()
    prepare_resume(config)
    gpus = visible_gpus()
    placements, choices = local_plan(config, gpus)
    notes = gather_inputs(config).notes
    placements, movable = set_aside_movable(config, placements, gpus, cores())
    movable = with_fewest_ranks(movable, config) if movable else None
    if not already_finished(config):
        with Progress(folder, config.train.steps) as progress:
            for line in (*resume_lines(config), *notes, *choices, *config_warnings(config)):
                progress.say(line)
            progress.say(f"run folder: {folder.path}")
            arguments = ["--config", source, "--", *(overrides or [])]
            status, exit_status = uvloop.run(run_locally(config, placements, progress, arguments, movable))
        if not status or status.state != "finished":
            where = f" at step {status.version}" if status else ""
            print(f"Stopped{where}. The same command resumes the run.", file=sys.stderr)
            raise typer.Exit(exit_status)
    print(*result_lines(folder), sep="\n")


def launch(
    launcher: Annotated[Literal["tmux", "slurm"], typer.Argument(metavar="tmux|slurm")],
    source: ConfigArgument,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the scripts, and start nothing.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the run, and exit with its status.")] = False,
) -> None:
    """Train on a cluster. The config's cluster section names the machines. Run it again to resume."""
    plan = plan_cluster(load_config(source, overrides or []))
    print_notes(other_folder_warning(source, overrides or [], plan.config))
    job = SlurmJob(plan) if launcher == "slurm" else TmuxSession(plan)
    print(*plan.describe(), *config_warnings(plan.config), sep="\n", file=sys.stderr)
    if dry_run:
        print(printable_script(job.preview()))
        return
    job.require_tools()
    RunFolder(plan.config.output).require_no_controller()
    prepare_resume(plan.config, deep=False)  # the job's controller reads every byte
    inputs = gather_inputs(plan.config)
    if not already_finished(plan.config):
        for line in (*resume_lines(plan.config), *inputs.notes):
            print(line, file=sys.stderr)
        ensure_key()
        raise typer.Exit(job.start(wait, inputs.needs_sandbox))

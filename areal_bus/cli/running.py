"""The commands that set up and run training."""

import sys
from typing import Annotated, Literal

import typer
import uvloop

from areal_bus.bus.keys import ensure_key
from areal_bus.bus.sockets import LOOPBACK, Address
from areal_bus.config.load import load_config, read_config
from areal_bus.config.render import commented
from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.launch.check import config_warnings, try_reward, try_the_algorithm
from areal_bus.launch.devices import set_aside_cpus, visible_gpus
from areal_bus.launch.estimates import estimates
from areal_bus.launch.layout import lay_out
from areal_bus.launch.local import LocalRun
from areal_bus.launch.placement import local_plan
from areal_bus.launch.preflight import changed_settings, gather_inputs, is_finished, resume_line
from areal_bus.launch.role import keep_controller, run_controller, run_worker
from areal_bus.launch.slurm import SlurmJob
from areal_bus.launch.tmux import TmuxSession
from areal_bus.observe.progress import Progress, result_lines
from areal_bus.records import Role
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows

ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a recipe.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as train.steps=40."),
]


def train(source: ConfigArgument, overrides: Overrides = None) -> None:
    """Run every role on this machine. The same command resumes a run."""
    config = load_config(source, overrides or [])
    folder = RunFolder(config.output)
    folder.require_no_controller()
    placements, choices = local_plan(config, visible_gpus())
    gather_inputs(config)
    if not _already_finished(config):
        with Progress(folder, config.train.steps) as progress:
            for line in (
                *_resuming(config),
                *choices,
                *config_warnings(config),
                f"run folder: {folder.path}",
            ):
                progress.say(line)
            local = LocalRun(config, placements, progress)
            status = uvloop.run(local.run(["--config", source, "--", *(overrides or [])]))
        if not status or status.state != "finished":
            where = f" at step {status.version}" if status else ""
            print(f"Stopped{where}. The same command resumes the run.", file=sys.stderr)
            raise typer.Exit(local.signals.exit_status)
    print(*result_lines(folder), sep="\n")


def run(
    role: Annotated[Role, typer.Option(help="Which role this process takes.")],
    overrides: Overrides = None,
    config: Annotated[str | None, typer.Option(help="For the controller: a YAML file or a recipe.")] = None,
    bind: Annotated[
        str | None,
        typer.Option(help="For the controller: tcp://HOST:PORT. Default: a free port on loopback."),
    ] = None,
    controller: Annotated[
        str | None,
        typer.Option(
            envvar="AREAL_BUS_CONTROLLER", help="tcp://HOST:PORT. Default: the run on this machine."
        ),
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(help="Such as 0-3, 0,2 or none. Default: the first visible GPU, if any.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="How many to start on CPUs.")] = 1,
    reward_cpus: Annotated[
        int, typer.Option(min=0, help="This many of the machine's CPUs are for reward workers alone.")
    ] = 0,
    restart: Annotated[bool, typer.Option("--restart", help="Start it again if it dies or freezes.")] = False,
) -> None:
    """Run one role. Roles start in any order."""
    if gpus and role in ("controller", "reward"):
        raise UserError(f"--gpus is for generators and the trainer, not for the {role} role.")
    set_aside_cpus(role, reward_cpus)
    if role == "controller":
        if workers > 1:
            raise UserError("a run has one controller, so it takes no --workers.")
        if not config:
            raise UserError("the controller needs --config, with a YAML file or the name of a recipe.")
        address, settings = Address.parse(bind) if bind else LOOPBACK, load_config(config, overrides or [])
        if restart:
            arguments = ["--config", config, "--", *(overrides or [])]
            raise typer.Exit(uvloop.run(keep_controller(settings, arguments, address)))
        RunFolder(settings.output).require_no_controller()
        inputs = gather_inputs(settings)
        raise typer.Exit(
            0 if _already_finished(inputs.config) else uvloop.run(run_controller(inputs, address))
        )
    if config or bind or overrides:
        raise UserError(
            f"--config, --bind and settings go to the controller, which passes them to each {role}."
        )
    found_at = Address.parse(controller) if controller else None
    raise typer.Exit(uvloop.run(run_worker(role, gpus, workers, found_at, restart)))


def launch(
    launcher: Annotated[Literal["tmux", "slurm"], typer.Argument(metavar="tmux|slurm")],
    source: ConfigArgument,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would run, and start nothing.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return when the run ends, with its status.")] = False,
) -> None:
    """Start every role over the machines in the config's cluster section. The same command resumes."""
    layout = lay_out(load_config(source, overrides or []))
    job = SlurmJob(layout) if launcher == "slurm" else TmuxSession(layout)
    print(*layout.describe(), *config_warnings(layout.config), sep="\n", file=sys.stderr)
    if dry_run:
        print(job.preview())
        return
    job.require_tools()
    RunFolder(layout.config.output).require_no_controller()
    gather_inputs(layout.config)
    if not _already_finished(layout.config):
        for line in _resuming(layout.config):
            print(line, file=sys.stderr)
        ensure_key()
        raise typer.Exit(job.start(wait))


def init(recipe: Annotated[str, typer.Argument(metavar="RECIPE")], overrides: Overrides = None) -> None:
    """Print a recipe with every setting explained, to save and edit."""
    print(commented(read_config(recipe, overrides or [])), end="")


def check(source: ConfigArgument, overrides: Overrides = None) -> None:
    """Validate the config, data, model and reward, and estimate memory and disk, without training."""
    config = load_config(source, overrides or [])
    if config.cluster.node_count > 1 or config.cluster.gpus_per_node:
        layout = lay_out(config)
        config, choices, on_gpu = layout.config, layout.describe(), config.cluster.gpus_per_node > 0
    else:
        gpus = visible_gpus()
        choices, on_gpu = local_plan(config, gpus)[1], bool(gpus)
    inputs = gather_inputs(config)
    try_the_algorithm(config)
    reward = uvloop.run(try_reward(inputs))
    sizes = {"train": inputs.train_set} | inputs.eval_sets
    print("data: " + ", ".join(f"{len(tasks)} tasks in {name}" for name, tasks in sizes.items()))
    print(f"reward: {reward}", *choices, *config_warnings(config), sep="\n")
    print(*estimates(inputs, on_gpu), *_resuming(config), sep="\n")


def _already_finished(config: Config) -> bool:
    if finished := is_finished(config):
        print(
            f"{config.output} is finished. Raise train.steps to go on, or set another output.",
            file=sys.stderr,
        )
    return finished


def _resuming(config: Config) -> list[str]:
    folder = RunFolder(config.output)
    if not folder.metrics.exists():
        return []
    step, checkpoint = len(stored_rows(folder.metrics)), max(folder.numbered("checkpoints"), default=0)
    return [resume_line(step, checkpoint), *changed_settings(config)]

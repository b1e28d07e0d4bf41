"""The commands that set up and run training."""

import sys
from typing import Annotated

import typer
import uvloop

from areal_bus.bus.sockets import Address
from areal_bus.config.load import load_config, read_config
from areal_bus.config.render import commented
from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.launch.check import estimates, local_plan, try_reward
from areal_bus.launch.devices import select_gpus, visible_gpus
from areal_bus.launch.local import LocalRun
from areal_bus.launch.preflight import changed_settings, gather_inputs, is_finished
from areal_bus.launch.role import run_controller, run_worker
from areal_bus.observe.progress import Progress, result_lines
from areal_bus.records import Role
from areal_bus.store.folder import RunFolder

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
            for line in (*_resuming(config), *choices, f"run folder: {folder.path}"):
                progress.say(line)
            local = LocalRun(folder, placements, progress)
            status = uvloop.run(local.run(["--config", source, "--", *(overrides or [])]))
        if not status or status.state != "finished":
            where = f" at step {status.version}" if status else ""
            print(f"Stopped{where}. The same command resumes the run.", file=sys.stderr)
            raise typer.Exit(128 + local.interrupted_by if local.interrupted_by else 0)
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
) -> None:
    """Run one role. Roles start in any order."""
    if gpus and role in ("controller", "reward"):
        raise UserError(f"--gpus is for generators and the trainer, not for the {role} role.")
    if role == "controller":
        if not config:
            raise UserError("the controller needs --config, with a YAML file or the name of a recipe.")
        address = Address.parse(bind or "tcp://127.0.0.1:*")
        inputs = gather_inputs(load_config(config, overrides or []))
        raise typer.Exit(
            0 if _already_finished(inputs.config) else uvloop.run(run_controller(inputs, address))
        )
    if config or bind or overrides:
        raise UserError(
            f"--config, --bind and settings go to the controller, which passes them to each {role}."
        )
    devices = [] if role == "reward" else select_gpus(gpus, visible_gpus())
    raise typer.Exit(uvloop.run(run_worker(role, devices, Address.parse(controller) if controller else None)))


def init(recipe: Annotated[str, typer.Argument(metavar="RECIPE")], overrides: Overrides = None) -> None:
    """Print a recipe with every setting explained, to save and edit."""
    print(commented(read_config(recipe, overrides or [])), end="")


def check(source: ConfigArgument, overrides: Overrides = None) -> None:
    """Validate the config, data, model and reward, and estimate memory and disk, without training."""
    config = load_config(source, overrides or [])
    gpus = visible_gpus()
    _, choices = local_plan(config, gpus)
    inputs = gather_inputs(config)
    reward = uvloop.run(try_reward(inputs))
    sizes = {"train": inputs.train_set} | {name: each.tasks for name, each in inputs.eval_sets.items()}
    print("data: " + ", ".join(f"{len(tasks)} tasks in {name}" for name, tasks in sizes.items()))
    print(f"reward: {reward}", *choices, *estimates(inputs, bool(gpus)), *_resuming(config), sep="\n")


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
    return [f"resuming after step {len(folder.metrics.read_text().splitlines())}", *changed_settings(config)]

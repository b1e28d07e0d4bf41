"""The commands that try data, rewards and models, with no run."""

import json
from typing import Annotated, Any

import typer
import uvloop

from areal_bus import users_code
from areal_bus.cli.running import Overrides
from areal_bus.config.load import default_config, load_config
from areal_bus.config.schema import Config
from areal_bus.errors import RunFailed, UserError
from areal_bus.launch.offline import evaluate, grade_rows
from areal_bus.launch.preflight import read_inputs
from areal_bus.tasks.dataset import DataSet
from areal_bus.tasks.sources import pinned_source

File = Annotated[str, typer.Argument(metavar="FILE", help="Anything that data.train may name.")]
Settings = Annotated[
    str | None, typer.Option("--config", help="A YAML file or a recipe to take settings from.")
]


def data(file: File, overrides: Overrides = None, config: Settings = None) -> None:
    """Print each task as it is understood, as JSON Lines."""
    for task in DataSet(pinned_source(file), _settings(config, overrides or [])).as_understood():
        _show(task)


def grade(
    file: File,
    overrides: Overrides = None,
    reward: Annotated[str | None, typer.Option(help="math, code, FILE.py:NAME or module:NAME.")] = None,
    config: Settings = None,
) -> None:
    """Print each row, in order, with the reward for its response."""
    settings = _settings(config, [*(overrides or []), *([f"reward.function={reward}"] if reward else [])])
    users_code.fingerprint(settings, "reward")
    errors = []

    def show(row: dict[str, Any]) -> None:
        errors.append(row["error"] if row["reward"] is None else None)
        _show(row)

    uvloop.run(grade_rows(pinned_source(file), settings, show))
    if all(errors):
        raise RunFailed(f"no row could be graded. The last error was:\n{errors[-1]}")


def eval(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub name or a folder.")],
    overrides: Overrides = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Default: the config's data.eval.")] = None,
    config: Settings = None,
) -> None:
    """Print a model's accuracy and pass@k, as a run's evaluation would."""
    given = [*(overrides or []), f"model={model}", *([f"data.eval={data}"] if data else [])]
    settings = _settings(config, given)
    if not settings.data.eval:
        raise UserError("there is nothing to evaluate on. Give --data FILE.")
    uvloop.run(evaluate(read_inputs(settings, for_training=False), _show))


def _settings(source: str | None, overrides: list[str]) -> Config:
    return load_config(source, overrides) if source else default_config(overrides)


def _show(row: dict[str, Any]) -> None:
    print(json.dumps(row, default=str))

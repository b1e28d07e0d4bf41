"""How far `cluster.rebalance` may shrink the trainer."""

from collections.abc import Callable

import psutil

from areal_bus.cli.trainer_memory import PROCESS_BYTES, trainer_bytes
from areal_bus.config.schema import Config
from areal_bus.launch.placement import MovableDevices
from areal_bus.models.source import find_configured_model, parameter_count
from areal_bus.store.folder import RunFolder
from areal_bus.system.devices import gpu_bytes

_USABLE = 0.8  # of a device's memory, because the estimate leaves out the allocator's and NCCL's


def with_fewest_ranks(movable: MovableDevices, config: Config) -> MovableDevices:
    """Only the first node works it out, because that one has the model already."""
    if movable.first or config.train.ranks == 1:
        return movable
    folder = RunFolder(config.output)
    model, _ = find_configured_model(config, folder.info().model_commit if folder.holds_a_run() else None)
    if not (parameters := parameter_count(model)):
        return movable._replace(fewest_ranks=config.train.ranks)
    memory = gpu_bytes() if movable.gpus else psutil.virtual_memory().total / movable.number

    def fits(ranks: int) -> bool:
        smaller = config.model_copy(update={"train": config.train.model_copy(update={"ranks": ranks})})
        return (
            trainer_bytes(smaller, model, parameters, bool(movable.gpus)) + PROCESS_BYTES <= _USABLE * memory
        )

    return movable._replace(fewest_ranks=fewest_that_fit(config.train.ranks, fits))


def fewest_that_fit(start: int, fits: Callable[[int], bool]) -> int:
    """The number that the run starts with is the user's choice, so it is always allowed."""
    return next((ranks + 1 for ranks in range(start - 1, 0, -1) if not fits(ranks)), 1)

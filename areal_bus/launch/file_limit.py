"""The controller's check, at start-up, that it may open enough files for the run's workers."""

from contextlib import suppress

import structlog

from areal_bus.bus.open_files import most_workers, raise_file_limit, too_few_files
from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.launch.cluster import plan_cluster

log = structlog.get_logger()
_LARGE_RUN = 1000  # workers


def expected_workers(config: Config) -> int:
    borrowers = config.train.ranks if config.cluster.rebalance else 0
    if config.cluster.node_count > 1 or config.cluster.gpus_per_node:
        with suppress(UserError):  # a cluster that cannot be launched; its roles may be started by hand
            return borrowers + sum(node_role.processes for node_role in plan_cluster(config).node_roles)
    return (
        (config.generator.workers or 1)
        + config.reward.workers
        + config.train.ranks
        + config.teacher.processes
        + borrowers
    )


def require_enough_files(config: Config) -> None:
    """More workers than the config names may be started by hand, so a low limit also gets a warning."""
    limit, workers = raise_file_limit(), expected_workers(config)
    if workers > most_workers(limit):
        raise UserError(f"this run has {workers} workers, but {too_few_files(limit, workers)}.")
    if most_workers(limit) < _LARGE_RUN:
        log.warning(too_few_files(limit, _LARGE_RUN))

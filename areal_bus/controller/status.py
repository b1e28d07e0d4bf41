"""A run as `status` shows it."""

import os
import socket
from itertools import chain, zip_longest

from areal_bus.controller.coordinator import Coordinator
from areal_bus.controller.waiting import stuck_ranks, waiting_for
from areal_bus.events import Status, WorkerStatus
from areal_bus.schedule.bottleneck import busy, verdict

_MOST_WARNINGS = 8  # of workers


def run_status(run: Coordinator, ports: dict[str, int], rejected_events: int, warnings: list[str]) -> Status:
    config, version, recent = run.config, run.versions.committed, run.ledger.recent_metrics
    by_role, by_worker = run.usage.recent_shares()
    myself = WorkerStatus(
        name="controller", role="controller", host=socket.gethostname(), pid=os.getpid(), version=version
    )
    workers = run.workers.statuses({name: busy(shares) for name, shares in by_worker.items()})
    is_at_work = run.workers.has_every_role or run.state != "running"
    can_judge = (
        run.usage.has_a_whole_step and is_at_work and (run.state == "finished" or not stuck_ranks(run))
    )
    missing = run.training.missing_checkpoint() if run.state == "stopped" else None
    said = (warning for worker in run.workers.of("generator") for warning in worker.warnings)
    stuck_episodes = any(not warning.startswith("an agent's") for warning in said)  # see rollout/notices.py
    return Status(
        output=config.output,
        state=run.state,
        version=version,
        steps=config.train.steps,
        waiting_for=waiting_for(run),
        error=run.error,
        running_groups=len(run.buffer.running),
        ready_groups=len(run.buffer.ready),
        rejected_events=rejected_events,
        given_up=run.given_up,
        excused_deaths=run.dispatcher.deaths.excused,
        ranks=run.team.ranks,
        ranks_joined=0 if run.ended else run.team.joined,
        workers=[] if run.ended else [myself, *workers],
        ports=ports,
        buffer_size=config.buffer_size,
        max_lag=config.staleness.max,
        recent_rewards=[row["reward_mean"] for row in recent if row["reward_mean"] is not None],
        recent_lags=[row["staleness_max"] for row in recent],
        activities=by_role,
        verdict=verdict(by_role, config, stuck_episodes) if can_judge else None,
        silent_after_s=config.bus.silent_after_s,
        split=run.rebalancing.status(),
        warnings=[
            *warnings,
            *run.rebalancing.warnings,
            *run.symptoms.warnings,
            *filter(None, [missing]),
            *_workers_warnings(run),
        ],
    )


def _workers_warnings(run: Coordinator) -> list[str]:
    """Each worker's first, and most urgent, comes before any worker's second."""
    by_worker = [
        [f"{worker.role} {worker.label}: {warning}" for warning in worker.warnings]
        for worker in run.workers.by_name.values()
        if worker.warnings
    ]
    warnings = list(filter(None, chain.from_iterable(zip_longest(*by_worker))))
    if len(warnings) > _MOST_WARNINGS:
        return [*warnings[:_MOST_WARNINGS], "workers have more warnings than these."]
    return warnings

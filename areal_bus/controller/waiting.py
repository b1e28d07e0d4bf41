"""What a run is waiting for, and on whom, in words."""

from collections.abc import Callable, Sequence

from areal_bus.controller.coordinator import Coordinator
from areal_bus.records import Role
from areal_bus.schedule.dispatch import Work
from areal_bus.schedule.hosting import Guest
from areal_bus.schedule.workers import Worker

_NAMES: dict[Role, str] = {
    "generator": "a generator",
    "reward": "a reward worker",
    "trainer": "the trainer",
    "teacher": "a teacher",
}
_MOST_NAMED = 3


class StallReports:
    """When to say that no step has come: after a while, and then each time that the wait has doubled."""

    def __init__(self, first_s: float, clock: Callable[[], float]) -> None:
        self._first_s, self._clock = first_s, clock
        self._version, self._since, self._next_s = -1, clock(), first_s

    def due(self, version: int) -> float | None:
        if version != self._version:
            self._version, self._since, self._next_s = version, self._clock(), self._first_s
        if (waited_s := self._clock() - self._since) < self._next_s:
            return None
        self._next_s = 2 * waited_s
        return waited_s


def waiting_for(run: Coordinator) -> str | None:
    if run.state == "stopping":
        return f"the trainer to finish its step and checkpoint{stuck_ranks(run)}"
    return None if run.ended else _for_a_role(run) or _for_work(run)


def _for_a_role(run: Coordinator) -> str | None:
    workers, team = run.workers, run.team
    present = {role: [worker for worker in workers.of(role) if not worker.borrows] for role in workers.roles}
    if team.is_outgoing and not team.members:
        return f"the new split's trainer ranks: {team.joined} of {team.ranks} have joined"
    if absent := [role for role in workers.roles if not present[role]]:
        losses = "".join(f"; {role} {run.last_losses[role]}" for role in absent if role in run.last_losses)
        return f"{' and '.join(_NAMES[role] for role in absent)} to join{losses}"
    if team.joined < team.ranks and not team.is_outgoing:
        return f"trainer ranks: {team.joined} of {team.ranks} have joined"
    if loading := [role for role in workers.roles if not any(worker.ready for worker in present[role])]:
        return f"{' and '.join(_NAMES[role] for role in loading)} to load{stuck_ranks(run)}"
    return None


def _for_work(run: Coordinator) -> str:
    buffer, evaluations, version = run.buffer, run.evaluations, run.versions.committed
    if buffer.released > version:
        return f"the trainer to finish step {version + 1}{stuck_ranks(run)}"
    if evaluations.version is not None:
        left = evaluations.tasks_left()
        return f"{left} more tasks of the evaluation at step {evaluations.version}{_holders(run)}"
    if version == buffer.rules.steps:
        return f"the trainer to write the final model{stuck_ranks(run)}"
    missing = buffer.rules.batch_size - len(buffer.ready)
    if missing <= 0 and not run.training.wants_a_batch:
        return f"the trainer to checkpoint or replay, and ask for step {version + 1}{stuck_ranks(run)}"
    if missing <= 0:
        return f"a slow group that step {version + 1} may not leave behind{_holders(run)}"
    if not buffer.running:
        generators = [worker for worker in run.workers.of("generator") if not worker.borrows]
        return f"a generator to load version {version}: {_named(run, generators)}"
    return f"{missing} more group{'s' if missing > 1 else ''} for step {version + 1}{_holders(run)}"


def _holders(run: Coordinator) -> str:
    generators, graders, teachers = (
        [worker for worker in run.workers.of(role) if worker.leases]
        for role in ("generator", "reward", "teacher")
    )
    words = ""
    held = (lease.work for worker in generators for lease in worker.leases.values())
    if groups := sum(not isinstance(work, Guest) for work in held):
        words += f"; {groups} running on generator {_named(run, generators)}{_stuck(generators)}"
    if waiting := len(run.dispatcher.waiting):
        words += f"; {waiting} waiting for a generator"
    if graders:
        answers = len(run.dispatcher.to_grade) + sum(len(worker.leases) for worker in graders)
        words += f"; {answers} answers to grade on reward worker {_named(run, graders)}"
    if teachers:
        groups = len(run.dispatcher.to_score) + sum(len(worker.leases) for worker in teachers)
        words += f"; {groups} to score on teacher {_named(run, teachers)}"
    return words


def _stuck(generators: Sequence[Worker[Work]]) -> str:
    """The first warning about an episode whose group is still running."""
    for worker in generators:
        for warning in worker.warnings:
            if warning.startswith(tuple(f"episode {lease}/" for lease in worker.leases)):
                return f"; {warning.rstrip('.')}"
    return ""


def stuck_ranks(run: Coordinator) -> str:
    """Empty unless the trainer is silent, or says that it makes no progress."""
    silent = [worker for worker in run.workers.of("trainer") if _silence(run, worker)]
    if silent:
        return f"; trainer {_named(run, silent)}"
    return next(
        (f"; {rank.warnings[0].rstrip('.')}" for rank in run.workers.of("trainer") if rank.warnings), ""
    )


def _named(run: Coordinator, workers: Sequence[Worker[Work]]) -> str:
    """The likeliest culprits first."""
    ranked = sorted(workers, key=lambda worker: (not _silence(run, worker), worker.progressed_at))
    likeliest = ranked[:_MOST_NAMED]
    others = f" and {len(workers) - len(likeliest)} more" if len(workers) > len(likeliest) else ""
    return " and ".join(worker.label + _silence(run, worker) for worker in likeliest) + others


def _silence(run: Coordinator, worker: Worker[Work]) -> str:
    seconds = run.workers.silence(worker)
    if not worker.joined:
        return ", yet to join again"
    return f", silent for {seconds:.0f} s" if seconds > run.config.bus.silent_after_s else ""

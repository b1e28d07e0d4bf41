"""What a run is waiting for, in words."""

from areal_bus.records import Role
from areal_bus.schedule.dispatch import Dispatcher
from areal_bus.schedule.team import Team

_NAMES: dict[Role, str] = {"generator": "a generator", "reward": "a reward worker", "trainer": "the trainer"}


def waiting_for(dispatcher: Dispatcher, team: Team, version: int) -> str:
    fleet, buffer, evaluations = dispatcher.fleet, dispatcher.buffer, dispatcher.evaluations
    if absent := [name for role, name in _NAMES.items() if not fleet.of(role)]:
        return f"{' and '.join(absent)} to join"
    if team.joined < team.ranks:
        return f"trainer ranks: {team.joined} of {team.ranks} have joined"
    if loading := [name for role, name in _NAMES.items() if not any(each.ready for each in fleet.of(role))]:
        return f"{' and '.join(loading)} to load"
    if buffer.released > version:
        return f"the trainer to finish step {version + 1}"
    if evaluations.version is not None:
        return f"{evaluations.tasks_left()} more tasks of the evaluation at step {evaluations.version}"
    if version == buffer.rules.steps:
        return "the trainer to write the final model"
    missing = buffer.rules.batch_size - len(buffer.ready)
    if missing <= 0:
        return f"a slow group that step {version + 1} may not leave behind"
    if not buffer.running:
        return f"a generator to load version {version}"
    backlog = f", with {len(dispatcher.to_grade)} answers queued for grading" if dispatcher.to_grade else ""
    return f"{missing} more groups for step {version + 1}{backlog}"

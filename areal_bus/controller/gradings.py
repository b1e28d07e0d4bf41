"""Answers on their way from a generator to a reward worker."""

from collections.abc import Callable

from areal_bus.events import Grade
from areal_bus.records import Task
from areal_bus.schedule.buffer import Slot
from areal_bus.schedule.dispatch import Dispatcher, Grading
from areal_bus.schedule.evaluation import EvalTask


class Gradings:
    def __init__(
        self, dispatcher: Dispatcher, task_of: Callable[[Slot | EvalTask], Task], max_bytes: int
    ) -> None:
        self._dispatcher, self._task_of, self._max_bytes = dispatcher, task_of, max_bytes

    def receive(self, generator: str, request: Grade) -> None:
        self._dispatcher.queue_grading(Grading(generator, request))

    def for_the_grader(self, grading: Grading) -> Grade:
        return grading.request

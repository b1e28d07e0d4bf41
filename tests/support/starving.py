"""Making one role far slower than the others."""

import pkgutil
import time

from tests.support.runs import WORKERS, questions, write_rows

_SLOW = {
    "generator": ("areal_bus.engines.torch_engine:TorchEngine", "_step", 0.03),
    "trainer": ("areal_bus.learning.learner:Learner", "step", 0.5),
}


def slow_down(owner, method, seconds):
    target = pkgutil.resolve_name(owner)
    original = getattr(target, method)
    setattr(target, method, lambda *arguments: time.sleep(seconds) or original(*arguments))


def start_starved_of(run, role, *settings):
    """A step takes about half a second, nearly all of it in that role."""
    write_rows(run.data, questions(40, grading="slow" if role == "reward" else "plain"))
    controller = run.controller("generator.max_concurrent=8", *settings)
    slowed = {role: (slow_down, *_SLOW[role])} if role in _SLOW else {}
    return [controller, *(run.worker(name, prepare=slowed.get(name)) for name in WORKERS)]

"""For `check`: how much a run will take of each source of its mix."""

from collections.abc import Iterator
from statistics import fmean

from areal_bus.config.mix import shares_at, turning_points
from areal_bus.config.reward_names import short_names
from areal_bus.config.schema import Config
from areal_bus.data.mix import by_source
from areal_bus.inputs import Inputs

_SAMPLED_STEPS = 1000
_SHOWN_STEPS = 6


def mix_lines(inputs: Inputs) -> Iterator[str]:
    config, schedules = inputs.config, inputs.config.data.mix
    if not schedules:
        return
    steps = config.train.steps
    count = min(steps, _SAMPLED_STEPS)
    sampled = [shares_at(schedules, 1 + int((number + 0.5) * steps / count)) for number in range(count)]
    turns = [*(step for step in turning_points(schedules.values()) if step < steps), steps]
    at_turns = {step: shares_at(schedules, step) for step in turns}
    for name, tasks in by_source(inputs.train_set).items():
        share = fmean(shares[name] for shares in sampled)
        epochs = share * steps * config.train.batch_size / len(tasks)
        treatment = "" if config.algorithm.resolved.is_supervised else _treatment(config.for_source(name))
        yield (
            f"source {name}: {100 * share:.3g}% of the run, which is {epochs:.3g} epochs of its {len(tasks)} "
            f"tasks{treatment}"
        )
        course = {step: shares[name] for step, shares in at_turns.items()}
        if len(set(course.values())) > 1:
            shown = [f"{100 * at:.3g}% at step {step}" for step, at in course.items()]
            if len(shown) > _SHOWN_STEPS:
                shown[_SHOWN_STEPS - 1 : -1] = ["..."]
            yield f"  its share is {', '.join(shown)}"
        if not any(course.values()):
            yield f"warning: the weight of {name} is 0 in all {steps} steps, so it is never trained on."
        elif (last := schedules[name][-1][0]) > steps:
            yield f"warning: the weights of {name} go on to step {last}, but train.steps is {steps}."
    for name, tasks in inputs.eval_sets.items():
        origin = f"those of the source {name}" if name in schedules else "the run's general ones"
        own = ", and its own" if tasks.source not in ("", name) else ""
        treatment = _treatment(config.for_source(tasks.source))
        yield f"evaluation set {name}: its settings are {origin}{own}{treatment}"


def _treatment(config: Config) -> str:
    rewards = " + ".join(short_names(config.reward).values())
    workflow = "rollout.command" if config.rollout.command else config.rollout.workflow.rpartition(":")[2]
    return f", with the reward {rewards} and the workflow {workflow}"

"""Which role holds a run back, and what to change."""

from collections.abc import Mapping

from areal_bus.config.schema import Config
from areal_bus.events import Verdict
from areal_bus.records import Activity, Bottleneck, Role

Shares = Mapping[Activity, float]
_FULL = 0.9
_MOSTLY = 0.75


def awaiting(shares: Shares) -> float:
    return shares.get("awaiting_rewards", 0) + shares.get("awaiting_teacher", 0)


def busy(shares: Shares) -> float:
    return round(max(1 - shares.get("idle", 0) - awaiting(shares), 0), 2)


def verdict(
    activities: Mapping[Role, Shares], config: Config, stuck_episodes: bool = False
) -> Verdict | None:
    """None until generators, reward workers and the trainer have been measured."""
    if not activities.keys() >= {"generator", "reward", "trainer"}:
        return None
    shares = activities["generator"], activities["reward"], activities["trainer"]
    bound = _what_bounds_generating_ahead(config)
    bottleneck, advice = _judge(*shares, activities.get("teacher", {"idle": 1.0}), bound)
    if stuck_episodes and bound in advice:  # running further ahead would only hide them for a while
        bottleneck = "generator"
        waits = f"the trainer waits {1 - busy(activities['trainer']):.0%} of the time"
        advice = f"{waits}, and episodes were stuck or given up: mend the lines that the warnings name"
    return Verdict(bottleneck=bottleneck, advice=advice)


def _what_bounds_generating_ahead(config: Config) -> str:
    lag = config.staleness.max
    if lag is None or config.buffer_size < (admitted := (lag + 1) * config.train.batch_size):
        return "buffer.size"
    return "staleness.max and buffer.size" if config.buffer.size == admitted else "staleness.max"


def _judge(
    generators: Shares, graders: Shares, trainer: Shares, teachers: Shares, bound: str
) -> tuple[Bottleneck, str]:
    trainer_waits = f"the trainer waits {1 - busy(trainer):.0%} of the time"
    generators_wait = f"generators wait {1 - busy(generators):.0%} of the time"
    if min(busy(trainer), busy(generators)) >= _FULL:
        return "none", "generators and the trainer are both busy: only more of both would be faster"
    if busy(trainer) < _FULL:
        holds_up = max(busy(trainer), _MOSTLY, min(busy(generators), _FULL))
        if busy(teachers) >= max(holds_up, busy(graders)):
            advice = "raise teacher.workers, or give them more cores or GPUs"
            return "teacher", f"{trainer_waits}, and teachers are {busy(teachers):.0%} busy: {advice}"
        if busy(graders) >= holds_up:
            advice = "raise reward.processes or reward.workers, or reward.concurrency for an async reward"
            return "reward", f"{trainer_waits}, and reward workers are {busy(graders):.0%} busy: {advice}"
        if generators.get("awaiting_rewards", 0) > 0.5:
            advice = f"raise {bound} or generator.max_concurrent"
            return "reward", f"{trainer_waits}, and slow rewards hold up generators: {advice}"
        if generators.get("awaiting_teacher", 0) > 0.5:
            advice = f"raise {bound} or teacher.workers"
            return "teacher", f"{trainer_waits}, and generators wait for the teacher: {advice}"
        if busy(generators) >= max(busy(trainer), _MOSTLY):
            bottleneck, advice = _advice_for_busy(generators, bound)
            return bottleneck, trainer_waits + advice
    if busy(trainer) < _MOSTLY:
        return "staleness", f"{trainer_waits} and {generators_wait}, each for the other: raise {bound}"
    if (saving := trainer.get("saving", 0)) > trainer.get("training", 0):
        advice = "raise train.batch_size or train.checkpoint_every, or put output on a faster disk"
        return "trainer", f"{generators_wait}, and the trainer saves for {saving:.0%}: {advice}"
    return "trainer", f"{generators_wait} for the trainer: give it more cores or GPUs (train.ranks)"


def _advice_for_busy(generators: Shares, bound: str) -> tuple[Bottleneck, str]:
    generating, evaluating = generators.get("generating", 0), generators.get("evaluating", 0)
    changing = generators.get("fetching", 0) + generators.get("swapping", 0)
    if evaluating > max(generating, changing):
        advice = "raise eval.every, or use a smaller set"
        return "evaluation", f", and generators evaluate for {evaluating:.0%}: {advice}"
    if changing > generating:
        advice = "raise train.batch_size, or use a faster disk or network"
        return "weights", f", and generators change weights for {changing:.0%}: {advice}"
    return "generator", f": add generators or raise {bound}"

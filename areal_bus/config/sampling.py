"""When `data.sampling: adaptive` would have no effect, or would do harm."""

from areal_bus.config.algorithm import Algorithm


def refuse_adaptive_sampling(place: str, algorithm: Algorithm, group_size: int) -> None:
    """It rests on one assumption: that a group whose rewards are all equal teaches nothing."""
    setting = f"{place}.sampling=adaptive"
    if not algorithm.reward_weight:
        raise ValueError(f"{setting} goes by rewards, which this algorithm does not learn from; set uniform")
    if group_size == 1:
        raise ValueError(f"{setting} compares the rewards within a group; raise rollout.group_size above 1")
    if algorithm.refill:  # which drops such groups, whatever they could teach
        return
    if algorithm.teacher_weight or algorithm.advantage in ("batch", "gae"):
        cause = "a teacher" if algorithm.teacher_weight else f"algorithm.advantage={algorithm.advantage}"
        raise ValueError(
            f"{setting} skips tasks whose rewards are all equal, but with {cause} the model learns from "
            "those too. Set uniform, or set algorithm.refill=true to do without them"
        )

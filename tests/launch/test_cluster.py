"""Which node runs what."""

import pytest

from areal_bus import UserError, load_config
from areal_bus.launch.cluster import plan_cluster


def placed(*overrides, recipe="quickstart"):
    plan = plan_cluster(load_config(recipe, overrides))
    return plan.config.train.ranks, [(s.role, s.node, s.processes, list(s.gpus)) for s in plan.node_roles]


def test_three_quarters_of_the_gpus_generate():
    assert placed("cluster={nodes: 2, gpus_per_node: 4}") == (
        2,
        [
            *(("trainer", 0, 2, [0, 1]), ("generator", 0, 2, [2, 3]), ("generator", 1, 4, [0, 1, 2, 3])),
            *(("reward", 0, 1, []), ("reward", 1, 1, [])),
        ],
    )
    assert placed("cluster.gpus_per_node=8", "generator.tensor_parallel=4")[1][1] == (
        "generator",
        0,
        1,
        [4, 5, 6, 7],
    )
    assert placed("cluster.gpus_per_node=8", "train.ranks=5")[0] == 5
    assert placed("cluster.gpus_per_node=4", "generator.workers=1")[1][1] == ("generator", 0, 1, [3])
    assert [placed(recipe=name)[0] for name in ("math-1.5b", "math-7b", "gsm8k-8gpu", "gsm8k-1gpu")] == [
        32,
        48,
        2,
        1,
    ]
    with pytest.raises(UserError, match="leave no node"):
        placed("cluster.gpus_per_node=4", "train.ranks=4")


def test_a_temperature_that_vllm_refuses_is_refused_before_any_node_is_taken():
    hot = ["output=unused", "rollout.temperature=3"]
    with pytest.raises(UserError, match=r"rollout\.temperature is 3\.0"):
        plan_cluster(load_config("math-7b", [*hot, "generator.engine=vllm"]))
    assert plan_cluster(load_config("math-7b", [*hot, "generator.engine=torch"])).node_roles

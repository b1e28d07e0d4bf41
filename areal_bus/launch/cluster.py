"""Which node of a cluster runs what."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from areal_bus.config.schema import Config
from areal_bus.engines.load import check_temperatures
from areal_bus.errors import UserError
from areal_bus.records import Role


class NodeRole(NamedTuple):
    """One role's processes on one node."""

    role: Role
    node: int
    processes: int
    gpus: range = range(0)  # counted within the node


class ClusterPlan(NamedTuple):
    """The controller runs on node 0, and the trainer on the first nodes."""

    config: Config  # with the counts that were worked out
    shares: list[NodeRole]

    def alike(self) -> Iterator[list[NodeRole]]:
        """Runs of neighbouring nodes that do the same."""
        for _, run in groupby(
            enumerate(self.shares),
            key=lambda pair: (pair[1]._replace(node=0), pair[1].node - pair[0]),
        ):
            yield [share for _, share in run]

    def describe(self) -> list[str]:
        lines = []
        for first, *others in self.alike():
            nodes = f"each of nodes {first.node}-{others[-1].node}" if others else f"node {first.node}"
            gpus = f", GPUs {span(first.gpus)}" if first.gpus else ""
            lines.append(f"{first.role}: {first.processes} on {nodes}{gpus}")
        cluster, used = self.config.cluster, {(each.node, gpu) for each in self.shares for gpu in each.gpus}
        if idle := cluster.node_count * cluster.gpus_per_node - len(used):
            lines.append(
                f"warning: {idle} GPUs stay idle. See train.ranks, generator.workers and tensor_parallel."
            )
        return lines


def span(numbers: range) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def plan_cluster(config: Config) -> ClusterPlan:
    check_temperatures(config, config.cluster.gpus_per_node > 0)
    shares = list(_on_gpus(config) if config.cluster.gpus_per_node else _on_cpus(config))
    generating = [share.node for share in shares if share.role == "generator"]
    graders = max(config.reward.workers, len(generating))
    shares += _dealt("reward", [generating[index % len(generating)] for index in range(graders)])
    settings = config.model_dump()
    settings["train"]["ranks"] = sum(share.processes for share in shares if share.role == "trainer")
    settings["reward"]["processes"] = config.reward.processes or config.cluster.reward_cpus
    return ClusterPlan(Config.model_validate(settings), shares)


def _on_cpus(config: Config) -> Iterator[NodeRole]:
    nodes, ranks = config.cluster.node_count, config.train.ranks
    generators = config.generator.workers or max(nodes - ranks, 1)
    yield from _dealt("trainer", [index % nodes for index in range(ranks)])
    yield from _dealt("generator", [(ranks + index) % nodes for index in range(generators)])


def _on_gpus(config: Config) -> Iterator[NodeRole]:
    cluster, size = config.cluster, config.generator.tensor_parallel
    per_node, total = cluster.gpus_per_node, cluster.node_count * cluster.gpus_per_node
    if total == size == config.train.ranks == 1:
        yield from (NodeRole("trainer", 0, 1, range(1)), NodeRole("generator", 0, 1, range(1)))
        return
    ranks = config.train.ranks
    if ranks == 1:
        ranks = max(min(round(total * (1 - cluster.generator_share)), total - size), 1)
    training = [range(min(max(ranks - node * per_node, 0), per_node)) for node in range(cluster.node_count)]
    engines = [(per_node - len(gpus)) // size for gpus in training]
    if not any(engines):
        raise UserError(
            f"{ranks} trainer ranks on {cluster.node_count} nodes of {per_node} GPUs leave no node with "
            f"{size} for a generator. Add GPUs, or lower train.ranks or generator.tensor_parallel."
        )
    yield from (NodeRole("trainer", node, len(gpus), gpus) for node, gpus in enumerate(training) if gpus)
    wanted = config.generator.workers or sum(engines)
    if wanted > sum(engines):
        raise UserError(
            f"generator.workers is {wanted}, but the cluster's GPUs have room for {sum(engines)}."
        )
    for node, room in enumerate(engines):
        if count := max(min(room, wanted - sum(engines[:node])), 0):
            yield NodeRole("generator", node, count, range(per_node - count * size, per_node))


def _dealt(role: Role, nodes: list[int]) -> Iterator[NodeRole]:
    return (NodeRole(role, node, count) for node, count in sorted(Counter(nodes).items()))

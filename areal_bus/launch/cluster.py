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

    config: Config  # with train.ranks and reward.processes filled in
    node_roles: list[NodeRole]

    def role_ranges(self) -> Iterator[list[NodeRole]]:
        """The roles, grouped where consecutive nodes run the same one in the same way."""
        ranges = groupby(
            enumerate(self.node_roles), lambda pair: pair[1]._replace(node=pair[1].node - pair[0])
        )
        return ([node_role for _, node_role in pairs] for _, pairs in ranges)

    def processes(self, node: int, *roles: Role) -> int:
        return sum(entry.processes for entry in self.node_roles if entry.node == node and entry.role in roles)

    def reward_cpus(self, node: int) -> int:
        return self.processes(node, "reward") * self.config.cluster.reward_cpus

    def describe(self) -> list[str]:
        lines = []
        for first, *others in self.role_ranges():
            nodes = f"each of nodes {first.node}-{others[-1].node}" if others else f"node {first.node}"
            gpus = f", GPUs {span(first.gpus)}" if first.gpus else ""
            lines.append(f"{first.role}: {first.processes} on {nodes}{gpus}")
        used = {(entry.node, gpu) for entry in self.node_roles for gpu in entry.gpus}
        if idle := self.config.cluster.node_count * self.config.cluster.gpus_per_node - len(used):
            lines.append(
                f"warning: {idle} GPUs stay idle. See train.ranks, generator.workers and tensor_parallel."
            )
        return lines


def span(numbers: range) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def plan_cluster(config: Config) -> ClusterPlan:
    check_temperatures(config, config.cluster.gpus_per_node > 0)
    roles = list(_on_gpus(config) if config.cluster.gpus_per_node else _on_cpus(config))
    generating = [entry.node for entry in roles if entry.role == "generator"]
    reward_workers = max(config.reward.workers, len(generating))
    roles += _counted_by_node(
        "reward", [generating[index % len(generating)] for index in range(reward_workers)]
    )
    settings = config.model_dump()
    settings["train"]["ranks"] = sum(entry.processes for entry in roles if entry.role == "trainer")
    settings["reward"]["processes"] = config.reward.processes or config.cluster.reward_cpus
    return ClusterPlan(Config.model_validate(settings), roles)


def _on_cpus(config: Config) -> Iterator[NodeRole]:
    nodes, ranks = config.cluster.node_count, config.train.ranks
    generators = config.generator.workers or max(nodes - ranks, 1)
    yield from _counted_by_node("trainer", [index % nodes for index in range(ranks)])
    yield from _counted_by_node("generator", [(ranks + index) % nodes for index in range(generators)])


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


def _counted_by_node(role: Role, nodes: list[int]) -> Iterator[NodeRole]:
    return (NodeRole(role, node, count) for node, count in sorted(Counter(nodes).items()))

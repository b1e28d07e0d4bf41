"""Which node of a cluster runs what."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from areal_bus.config.schema import Config
from areal_bus.engines.load import check_temperatures
from areal_bus.errors import UserError
from areal_bus.launch.placement import NOTHING_TO_MOVE
from areal_bus.records import Role


class NodeRole(NamedTuple):
    """One role's processes on one node."""

    role: Role
    node: int
    processes: int
    gpus: range = range(0)  # counted within the node
    # Under cluster.rebalance: these devices train or generate, and the nodes before have this many such.
    # `role` is then trainer if any of them trains at the start.
    movable: int | None = None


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

    def computing(self, node: int) -> int:
        """The node's processes that run a model."""
        return self.processes(node, "generator", "trainer", "teacher")

    @property
    def shares_a_gpu(self) -> bool:
        used = [(entry.node, gpu) for entry in self.node_roles for gpu in entry.gpus]
        return len(set(used)) < len(used)

    def reward_cpus(self, node: int) -> int:
        return self.processes(node, "reward") * self.config.cluster.reward_cpus

    def describe(self) -> list[str]:
        lines = []
        alike = [e if e.movable is None else e._replace(role="generator", movable=0) for e in self.node_roles]
        for first, *others in self._replace(node_roles=alike).role_ranges():
            role = first.role if first.movable is None else "devices that train or generate"
            nodes = f"each of nodes {first.node}-{others[-1].node}" if others else f"node {first.node}"
            gpus = f", GPUs {span(first.gpus)}" if first.gpus else ""
            lines.append(f"{role}: {first.processes} on {nodes}{gpus}")
        if self.config.cluster.rebalance:
            start = f"cluster.rebalance: the first {self.config.train.ranks} of those train at the start"
            lines.append(NOTHING_TO_MOVE if self.shares_a_gpu else start)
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
    plan = ClusterPlan(Config.model_validate(settings), roles)
    if config.cluster.rebalance and not plan.shares_a_gpu:
        return plan._replace(node_roles=_with_movable_devices(plan))
    return plan


def _with_movable_devices(plan: ClusterPlan) -> list[NodeRole]:
    """One entry for each node's ranks and generators together. A teacher's GPUs come before theirs."""
    config, first = plan.config, 0
    movable, fixed = [], [entry for entry in plan.node_roles if entry.role == "reward"]
    for node in range(config.cluster.node_count):
        here = [entry for entry in plan.node_roles if entry.node == node]
        teachers = [e._replace(gpus=range(len(e.gpus))) for e in here if e.role == "teacher"]
        fixed += teachers
        teaching, used = (sum(len(entry.gpus) for entry in entries) for entries in (teachers, here))
        gpus = range(teaching, used if config.generator.workers else config.cluster.gpus_per_node)
        if count := len(gpus) or plan.processes(node, "generator", "trainer"):
            movable.append(
                NodeRole("trainer" if first < config.train.ranks else "generator", node, count, gpus, first)
            )
            first += count
    return [*movable, *sorted(fixed, key=lambda entry: entry.role)]


def _on_cpus(config: Config) -> Iterator[NodeRole]:
    nodes, ranks = config.cluster.node_count, config.train.ranks
    generators = config.generator.workers or max(nodes - ranks, 1)
    yield from _counted_by_node("trainer", [index % nodes for index in range(ranks)])
    yield from _counted_by_node("generator", [(ranks + index) % nodes for index in range(generators)])
    teachers = range(ranks + generators, ranks + generators + config.teacher.processes)
    yield from _counted_by_node("teacher", [index % nodes for index in teachers])


def _on_gpus(config: Config) -> Iterator[NodeRole]:
    cluster, size = config.cluster, config.generator.tensor_parallel
    per_node, total = cluster.gpus_per_node, cluster.node_count * cluster.gpus_per_node
    teaching = config.teacher.processes * config.teacher.tensor_parallel
    is_short = total == 1 or (total == 2 and teaching and config.generator.workers in (None, 1))
    if is_short and size == config.train.ranks == 1 and teaching <= 1:
        yield from _sharing_the_first_gpu(config)
        return
    ranks = config.train.ranks
    if ranks == 1:
        others = total - teaching
        ranks = max(min(round(others * (1 - cluster.generator_share)), others - size), 1)
    training = [range(min(max(ranks - node * per_node, 0), per_node)) for node in range(cluster.node_count)]
    teachers = list(_teachers_after(training, config))
    taken = {entry.node: entry.gpus.stop for entry in teachers}
    engines = [(per_node - taken.get(node, len(gpus))) // size for node, gpus in enumerate(training)]
    if not any(engines):
        beside = f", beside the teacher's {teaching}," if teaching else ""
        raise UserError(
            f"{ranks} trainer ranks on {cluster.node_count} nodes of {per_node} GPUs{beside} leave no node "
            f"with {size} for a generator. Add GPUs, or lower train.ranks or generator.tensor_parallel."
        )
    yield from (NodeRole("trainer", node, len(gpus), gpus) for node, gpus in enumerate(training) if gpus)
    yield from teachers
    wanted = config.generator.workers or sum(engines)
    if wanted > sum(engines):
        raise UserError(
            f"generator.workers is {wanted}, but the cluster's GPUs have room for {sum(engines)}."
        )
    for node, room in enumerate(engines):
        if count := max(min(room, wanted - sum(engines[:node])), 0):
            yield NodeRole("generator", node, count, range(per_node - count * size, per_node))


def _sharing_the_first_gpu(config: Config) -> Iterator[NodeRole]:
    """On one GPU every role shares it. Of two, a teacher shares the trainer's."""
    last = config.cluster.gpus_per_node - 1
    yield NodeRole("trainer", 0, 1, range(1))
    if config.teacher.model:
        yield NodeRole("teacher", 0, 1, range(1))
    yield NodeRole("generator", config.cluster.node_count - 1, 1, range(last, last + 1))


def _teachers_after(training: list[range], config: Config) -> Iterator[NodeRole]:
    """They take the first GPUs that the trainer leaves."""
    left, size, per_node = (
        config.teacher.processes,
        config.teacher.tensor_parallel,
        config.cluster.gpus_per_node,
    )
    for node, gpus in enumerate(training):
        if count := min((per_node - len(gpus)) // size, left):
            yield NodeRole("teacher", node, count, range(len(gpus), len(gpus) + count * size))
            left -= count
    if left:
        raise UserError(
            f"teacher.workers is {config.teacher.workers}, but the GPUs that do not train have room for "
            f"{config.teacher.workers - left}. Add GPUs, or lower train.ranks or teacher.tensor_parallel."
        )


def _counted_by_node(role: Role, nodes: list[int]) -> Iterator[NodeRole]:
    return (NodeRole(role, node, count) for node, count in sorted(Counter(nodes).items()))

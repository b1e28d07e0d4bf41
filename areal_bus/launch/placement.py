"""Which worker gets which of this machine's cores and GPUs, and which engine."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from areal_bus.config.schema import Config
from areal_bus.engines.load import check_temperatures, choose_engine
from areal_bus.engines.teacher import engine_config, naming_the_teachers_settings
from areal_bus.engines.vllm_options import check_options, installed_options
from areal_bus.errors import UserError
from areal_bus.records import Role
from areal_bus.system.devices import THREADS_ALONE, cores, given_threads


class Placement(NamedTuple):
    role: Role
    gpus: Sequence[str]  # as CUDA_VISIBLE_DEVICES names them; none for the CPU
    threads: int
    threads_alone: int | None = None  # for a generator, while the trainer waits

    @property
    def environment(self) -> dict[str, str]:
        alone = {THREADS_ALONE: str(self.threads_alone)} if self.threads_alone else {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus), "OMP_NUM_THREADS": str(self.threads), **alone}

    def describe(self) -> str:
        if self.gpus:
            return f"GPU {','.join(self.gpus)}"
        return f"CPU, {self.threads} thread{'s' if self.threads > 1 else ''}"


class MovableDevices(NamedTuple):
    """Those of this machine that train or generate, as `cluster.rebalance` decides."""

    first: int  # how many the nodes before this one have
    number: int
    gpus: Sequence[str]  # none on CPUs, where a device is a share of the cores
    threads: int  # for each
    fewest_ranks: int = 1

    def per_generator(self, config: Config) -> int:
        return config.generator.tensor_parallel if self.gpus else 1


NOTHING_TO_MOVE = "warning: cluster.rebalance has no effect here, because roles already share a GPU"


def lends(config: Config) -> bool:
    """Not where answers cannot move, would lose their routes by moving, or are not sampled at all."""
    stay = config.generator.swap == "drain" or config.experts.replay_routing
    return not (stay or config.algorithm.resolved.is_supervised)


def gpus_for_one(role: Role, config: Config) -> int:
    sizes = {"generator": config.generator.tensor_parallel, "teacher": config.teacher.tensor_parallel}
    return sizes.get(role, 1)


def engine_of(role: Role, config: Config, on_gpu: bool) -> str:
    if role != "teacher":
        return choose_engine(config.generator, on_gpu)
    with naming_the_teachers_settings():
        return choose_engine(engine_config(config).generator, on_gpu)


def gpus_per_process(role: Role, config: Config, gpus: Sequence[str]) -> list[Sequence[str]]:
    """Split the GPUs among processes: one list for each generator, teacher or trainer rank."""
    size = gpus_for_one(role, config)
    if len(gpus) % size:
        raise UserError(
            f"{role}.tensor_parallel is {size}, which does not divide the {len(gpus)} GPUs given."
        )
    if role == "trainer" and len(gpus) > config.train.ranks:
        raise UserError(
            f"--gpus makes {len(gpus)} ranks, but train.ranks is {config.train.ranks}. "
            "Give the controller the total over all nodes."
        )
    if size > 1 and gpus and engine_of(role, config, True) != "vllm":
        raise UserError(f"{role}.tensor_parallel needs vLLM. Install the [vllm] extra.")
    return [gpus[start : start + size] for start in range(0, len(gpus), size)]


def place_roles(config: Config, gpus: Sequence[str], core_count: int) -> list[Placement]:
    """Place the workers of `train`. The trainer takes the last GPUs, and shares them if none are left."""
    ranks, size = config.train.ranks, config.generator.tensor_parallel
    if gpus and ranks > len(gpus):
        raise UserError(
            f"train.ranks is {ranks}, but there are {len(gpus)} GPUs here. Try `areal-bus launch`."
        )
    spare = gpus[:-ranks] if len(gpus) - ranks >= size else gpus
    teaching = _teachers_gpus(config, gpus)
    untaught = [gpu for gpu in spare if not any(gpu in own for own in teaching)]
    if len(untaught) >= (config.generator.workers or 1) * size:
        spare = untaught
    room = gpus_per_process("generator", config, spare[: len(spare) // size * size] or spare)
    generators = config.generator.workers or max(len(room), 1)
    if gpus and generators > len(room):
        raise UserError(f"generator.workers is {generators}, but the GPUs here have room for {len(room)}.")
    threads, alone = max(core_count // (generators + ranks + config.teacher.processes), 1), None
    rank_threads = max((core_count - generators * threads) // ranks, 1)
    if given := given_threads():
        threads = rank_threads = given
    elif not gpus:
        # Each side takes the other's cores while that one waits. The trainer's threads sleep when there is
        # no core for them, but their number is fixed, so that a replay adds up in the same order.
        rank_threads, alone = max(core_count // ranks, 1), max(core_count // generators, 1)
    return [
        *(Placement("trainer", gpus[-ranks:][rank : rank + 1], rank_threads) for rank in range(ranks)),
        *(Placement("generator", room[index] if room else [], threads, alone) for index in range(generators)),
        *(Placement("reward", [], 1) for _ in range(config.reward.workers)),
        *(Placement("teacher", own, threads) for own in teaching or [[]] * config.teacher.processes),
    ]


def set_aside_movable(
    config: Config, placements: Sequence[Placement], gpus: Sequence[str], core_count: int
) -> tuple[list[Placement], MovableDevices | None]:
    """The workers that stay where they are, and the devices of the others."""
    used = [gpu for placement in placements for gpu in placement.gpus]
    if not config.cluster.rebalance or len(set(used)) < len(used):
        return list(placements), None
    fixed = [placement for placement in placements if placement.role not in ("generator", "trainer")]
    teaching = {gpu for placement in fixed for gpu in placement.gpus}
    # From the last, where the trainer is. generator.workers keeps the run off the GPUs that it leaves out.
    own = [gpu for gpu in gpus[::-1] if gpu not in teaching and (gpu in used or not config.generator.workers)]
    number = len(own) or len(placements) - len(fixed)
    threads = given_threads() or max(core_count // (number + config.teacher.processes), 1)
    return fixed, MovableDevices(0, number, own, threads)


def _teachers_gpus(config: Config, gpus: Sequence[str]) -> list[Sequence[str]]:
    """Those before the trainer's, if that leaves the generators enough. Otherwise they share the last."""
    teacher, generator = config.teacher, config.generator
    if not (gpus and (wanted := teacher.processes * teacher.tensor_parallel)):
        return []
    if wanted > len(gpus):
        raise UserError(
            f"teacher.workers and teacher.tensor_parallel ask for {wanted} GPUs, "
            f"but there are {len(gpus)} here."
        )
    spare = gpus[: -config.train.ranks]
    has_room = len(spare) - wanted >= (generator.workers or 1) * generator.tensor_parallel
    return gpus_per_process("teacher", config, (spare if has_room else gpus)[-wanted:])


def describe_placements(config: Config, placements: Sequence[Placement]) -> list[str]:
    ranks = [placement for placement in placements if placement.role == "trainer"]
    training = {gpu for rank in ranks for gpu in rank.gpus}
    lines = []
    for placement in placements:
        if placement.role in ("generator", "teacher"):
            shared = ", with the memory that the trainer leaves" if training & set(placement.gpus) else ""
            engine = engine_of(placement.role, config, bool(placement.gpus))
            lines.append(f"{placement.role}: {engine} engine on {placement.describe()}{shared}")
    return [*lines, *(f"trainer: on {rank.describe()}" for rank in ranks)]


def local_plan(config: Config, gpus: Sequence[str]) -> tuple[list[Placement], list[str]]:
    """The workers that `train` would start on this machine, and lines that describe them."""
    placements = place_roles(config, gpus, cores())
    notes = describe_placements(config, placements)
    if movable := set_aside_movable(config, placements, gpus, cores())[1]:
        notes = [*_describe_the_start(config, placements, movable)]
    elif config.cluster.rebalance:
        notes.append(NOTHING_TO_MOVE)
    check_temperatures(config, bool(gpus))
    if config.generator.vllm and choose_engine(config.generator, bool(gpus)) == "vllm":
        check_options(config.generator.vllm, installed_options())
    elif config.generator.vllm:
        notes.append("warning: generator.vllm has no effect on an engine other than vLLM")
    return placements, [*notes, *_check_the_teachers_engine(config, bool(gpus))]


def _describe_the_start(
    config: Config, placements: Sequence[Placement], movable: MovableDevices
) -> Iterator[str]:
    devices = f"GPUs {','.join(movable.gpus)}" if movable.gpus else f"{movable.number} shares of the cores"
    engine = engine_of("generator", config, bool(movable.gpus))
    yield f"trainer: starts on the first {config.train.ranks} of {devices} (cluster.rebalance)"
    lending = ", and on the trainer's while it waits" if lends(config) else ""
    yield f"generator: {engine} engine on the others{lending}"
    yield from describe_placements(
        config, [placement for placement in placements if placement.role == "teacher"]
    )


def _check_the_teachers_engine(config: Config, on_gpu: bool) -> Iterator[str]:
    given = config.teacher.model_dump(exclude_defaults=True)
    is_vllm = bool(given) and engine_of("teacher", config, on_gpu) == "vllm"
    if "vllm" in given and is_vllm:
        with naming_the_teachers_settings():
            check_options(config.teacher.vllm, installed_options())
    elif "vllm" in given:
        yield "warning: teacher.vllm has no effect on an engine other than vLLM"
    for name in ("tensor_parallel", "gpu_memory"):
        if name in given and not (is_vllm and on_gpu):
            yield f"warning: teacher.{name} has no effect here: it is for vLLM on a GPU"

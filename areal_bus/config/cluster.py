"""The settings of `areal-bus launch`."""

from typing import Annotated

from pydantic import Field, StrictBool

from areal_bus.config.base import Count, Section, Text, Whole

SlurmOptions = dict[Annotated[str, Field(pattern=r"^-*[A-Za-z][\w-]*$")], StrictBool | str | None]


class ClusterConfig(Section):
    nodes: Count | None = None
    """Machines that `areal-bus launch` uses. `null` uses all of `cluster.hosts`, or one if that is empty."""
    gpus_per_node: Whole = 0
    """GPUs to use on each machine. 0 runs on CPUs."""
    generator_share: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """The share of the GPUs that generate. The rest train."""
    rebalance: bool = False
    """Move devices between generating and training as the run's needs change, starting from the usual split.
    The trainer's devices also generate while it waits. `areal-bus train` reads this too."""
    reward_cpus: Count = 2
    """CPUs that each reward worker has to itself."""
    hosts: list[Text] = Field(default_factory=list)
    """For tmux: the machines to reach by ssh. An empty list means this machine."""
    ssh: Text = "ssh"
    """For tmux: the ssh command that reaches a host, with any options."""
    setup: str | list[str] = Field(default_factory=list)
    """Shell lines to run before the roles start, such as `module load cuda`."""
    wrap: str | list[str] = ""
    """A prefix for each role's command, such as one that enters a container: shell text, or a list."""
    python: Text | None = None
    """The Python interpreter on the nodes, inside `cluster.wrap`. `null` uses the one you launch with."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = Field(default_factory=dict)
    """Environment variables for every role. The shell does not expand their values."""
    sbatch: SlurmOptions = Field(default_factory=dict)
    """For SLURM: options for sbatch, such as `{partition: gpu, time: "24:00:00"}`. `true` passes a flag with
    no value, and `null` removes an option that areal-bus would set."""
    srun: SlurmOptions = Field(default_factory=dict)
    """For SLURM: options for the srun of every role, such as `{container-image: /images/rl.sqsh}`. With any,
    the controller runs under srun too."""
    network: Annotated[str, Field(pattern=r"^\w[\w.:/-]*$")] | None = None
    """The network that the roles talk over: an interface such as `ib0`, a subnet such as `10.1.0.0/16`, or
    the first node's IPv4 address. `null` goes by the first node's name."""

    @property
    def node_count(self) -> int:
        return self.nodes or len(self.hosts) or 1

"""The shell text that both launchers are made of. Everything but `setup`, `wrap` and `ssh` is quoted."""

import os
import shutil
import sys
from pathlib import Path
from shlex import join, quote

from areal_bus.bus.keys import key_file
from areal_bus.config.render import commented
from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.launch.cluster import ClusterPlan, NodeRole, span
from areal_bus.launch.node import key_digest
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder
from areal_bus.system.network import as_subnet

_NODE = "areal_bus.launch.node"


class Shell:
    def __init__(self, config: Config) -> None:
        self.folder = RunFolder(config.output)
        self._config = config
        # Each launch gets its own folder, so that a later one cannot change a job that is still queued.
        self.files = self.folder.launch / os.urandom(3).hex()

    def write(self, scripts: dict[str, str]) -> None:
        self.folder.create()
        for name, text in {"config.yaml": commented(self._config), **scripts}.items():
            write_atomically(self.files / name, text)

    def preamble(self) -> list[str]:
        """The lines that come before any role's command. They exit the shell if a line of `setup` fails."""
        cluster = self._config.cluster
        setup = [cluster.setup] if isinstance(cluster.setup, str) else cluster.setup
        checked = [f"{lines}\n(exit $?)" for lines in setup]  # set -e alone overlooks a failed `a && b`
        environment = dict(cluster.env)
        if os.environ.get("AREAL_BUS_KEY_FILE") or os.environ.get("XDG_CONFIG_HOME"):
            environment.setdefault("AREAL_BUS_KEY_FILE", str(key_file().absolute()))
        names_an_interface = cluster.network and not as_subnet(cluster.network)
        if names_an_interface and "NCCL_SOCKET_IFNAME" not in os.environ:
            environment.setdefault("NCCL_SOCKET_IFNAME", f"={cluster.network}")  # without =, it is a prefix
        return [
            f"cd {quote(str(Path.cwd()))} 2>/dev/null",
            *(f"export {name}={quote(value)}" for name, value in environment.items()),
            *(["set -e", *checked, "set +eu"] if setup else []),
        ]

    def command(self, *arguments: str, module: str = "areal_bus") -> str:
        cluster = self._config.cluster
        wrap = cluster.wrap if isinstance(cluster.wrap, str) else join(cluster.wrap)
        ours = join([cluster.python or sys.executable, "-P", "-m", module, *arguments])
        return f"{wrap.strip()} {ours}".lstrip()

    def controller(self, on_all_interfaces: bool, *options: str, prefix: str = "") -> list[str]:
        """Lines of which the last runs the controller. `prefix` goes before each of our commands."""
        lines = [f"listen_on={quote('*' if on_all_interfaces else '127.0.0.1')}"]
        if network := self._config.cluster.network:
            ask = self.command("address", network, module=_NODE)
            lines = [f"listen_on=$(set -o pipefail; {prefix}{ask} | tail -n 1) || exit"]
        config = str(self.files / "config.yaml")
        command = self.command("run", "--role", "controller", "--config", config, "--restart", *options)
        return [*lines, f'{prefix}{command} --bind "tcp://$listen_on:*"']

    def check(self, plan: ClusterPlan, node: int, needs_sandbox: bool) -> str:
        """A command that exits with status 2 and a message if the node lacks what its roles need."""
        config, network = self._config, self._config.cluster.network
        options = ["--key", key_digest()] if key_file().exists() else []
        reads_weights = config.weights.transport == "disk" and plan.processes(node, "generator")
        if node == 0 or plan.processes(node, "trainer") or reads_weights:
            options += ["--folder", str(self.files)]
        if needs_sandbox and plan.processes(node, "reward"):
            options += ["--sandbox", config.sandbox.model_dump_json()]
        if network and (node == 0 or not (subnet := as_subnet(network)) or subnet.num_addresses > 1):
            options += ["--network", network]
        return self.command("check", *options, module=_NODE)

    def worker(self, node_role: NodeRole, *options: str) -> str:
        """A worker's command line. It takes the controller's address from the shell variable `address`."""
        role, _, processes, gpus, movable = node_role
        devices = ["--gpus", span(gpus) if gpus else "none"] if role != "reward" else []
        count = ["--workers", str(processes)] if processes > 1 and not gpus else []
        moves = [] if movable is None else ["--movable", str(movable)]
        command = self.command("run", "--role", role, *devices, *count, *moves, "--restart", *options)
        return f'{command} --controller "$address"'


def require_program(name: str, advice: str) -> None:
    if not shutil.which(name):
        raise UserError(f"{name} is not installed here. {advice}")

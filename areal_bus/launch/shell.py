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
from areal_bus.launch.cluster import NodeRole, span
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder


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
        return [
            f"cd {quote(str(Path.cwd()))} 2>/dev/null",
            *(f"export {name}={quote(value)}" for name, value in environment.items()),
            *(["set -e", *checked, "set +eu"] if setup else []),
        ]

    def command(self, *arguments: str) -> str:
        cluster = self._config.cluster
        wrap = cluster.wrap if isinstance(cluster.wrap, str) else join(cluster.wrap)
        ours = join([cluster.python or sys.executable, "-P", "-m", "areal_bus", *arguments])
        return f"{wrap.strip()} {ours}".lstrip()

    def controller(self, on_all_interfaces: bool, *options: str) -> str:
        bind = "tcp://*:*" if on_all_interfaces else "tcp://127.0.0.1:*"
        config = str(self.files / "config.yaml")
        return self.command(
            "run", "--role", "controller", "--config", config, "--bind", bind, "--restart", *options
        )

    def worker(self, node_role: NodeRole, *options: str) -> str:
        """A worker's command line. It takes the controller's address from the shell variable `address`."""
        role, _, processes, gpus = node_role
        devices = ["--gpus", span(gpus) if gpus else "none"] if role != "reward" else []
        count = ["--workers", str(processes)] if processes > 1 and not gpus else []
        command = self.command("run", "--role", role, *devices, *count, "--restart", *options)
        return f'{command} --controller "$address"'


def require_program(name: str, advice: str) -> None:
    if not shutil.which(name):
        raise UserError(f"{name} is not installed here. {advice}")

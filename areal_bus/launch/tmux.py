"""`areal-bus launch tmux`: a window for each role and one for the tap, here or over ssh."""

import math
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from shlex import quote

from areal_bus.config.reward_names import key_variables
from areal_bus.errors import RunFailed, UserError
from areal_bus.launch import ssh_script
from areal_bus.launch.cluster import ClusterPlan, NodeRole
from areal_bus.launch.shell import Shell, require_program

_EXIT_GRACE_S = 3  # for workers to exit by themselves before their windows close
_OLDEST_TMUX = (3, 1)  # which reads commands from a pipe
# The user's own options come before these, and so win.
_SSH_OPTIONS = "-o ConnectTimeout=15 -o ServerAliveInterval=10"


class TmuxSession:
    def __init__(self, plan: ClusterPlan) -> None:
        self._plan = plan
        self._cluster = cluster = plan.config.cluster
        self._shell = Shell(plan.config)
        self._exit_file = self._shell.files / "exit-status"
        if cluster.node_count > max(len(cluster.hosts), 1):
            raise UserError(f"cluster.nodes is {cluster.node_count}, so list as many in cluster.hosts.")

    def require_tools(self) -> None:
        require_program("tmux", "Install it, or use `areal-bus train`.")
        shown = _tmux("-V")
        version = re.search(r"^tmux (?:next-)?(\d+)\.(\d+)", shown)  # a build from source may have no number
        if version and (int(version[1]), int(version[2])) < _OLDEST_TMUX:
            raise UserError(f"this is {shown}, and launching needs tmux 3.1 or later. Install a newer one.")

    def preview(self) -> str:
        return "\n".join(f"# window {name}\n{script}" for name, script in self._windows().items())

    def start(self, wait: bool, needs_sandbox: bool = False) -> int:
        windows, shell = self._windows(), self._shell
        shell.write({f"{name}.sh": script for name, script in windows.items()})
        with ThreadPoolExecutor(16) as pool:
            nodes = range(self._cluster.node_count)
            list(pool.map(lambda node: self._check(node, needs_sandbox), nodes))
        shell.folder.address.unlink(missing_ok=True)
        name = re.sub(r"[^\w-]", "_", f"areal-bus-{shell.folder.path.name}")
        if _has_session(f"={name}"):
            name += f"-{shell.files.name}"
        session = _tmux("new-session", "-dP", "-F", "#{session_id}", "-s", name, "-n", "controller", "cat")
        # A running server would hand out its own environment. Ours goes by pipe, since it may hold secrets.
        ours = {key: value for key, value in os.environ.items() if re.fullmatch(r"(?!TMUX|TERM$)\w+", key)}
        settings = [
            f"set-environment -t '{session}' {key} {quote(value)}"
            for key, value in ours.items()
            if value.isprintable()
        ]
        _tmux("source-file", "-", text="\n".join(settings) + "\n")
        for window in reversed(windows):
            script = ["bash", str(shell.files / f"{window}.sh")]
            if window == "controller":  # last, so that an early exit finds every window there
                _tmux("respawn-window", "-k", "-t", f"{session}:controller", *script)
            else:
                _tmux("new-window", "-da", "-t", f"{session}:controller", "-n", window, *script)
        print(name, flush=True)
        print(f"Started. Watch with: tmux attach -t {name}", file=sys.stderr)
        return self._wait(session) if wait else 0

    def _check(self, node: int, needs_sandbox: bool) -> None:
        command = self._on(node, self._shell.check(self._plan, node, needs_sandbox))
        done = subprocess.run(["bash", "-c", command], stdin=subprocess.DEVNULL, capture_output=True)
        if not done.returncode:
            return
        said = "\n" + (done.stdout + done.stderr).decode(errors="replace").strip()
        if done.returncode == UserError.exit_status and "\nerror: " in said:
            raise UserError(said.rpartition("\nerror: ")[2])
        host = self._cluster.hosts[node] if self._cluster.hosts else "this machine"
        if self._cluster.hosts and done.returncode == ssh_script.NO_CONNECTION:
            raise UserError(f"cannot reach {host}. Check cluster.hosts and cluster.ssh:{said[-2000:]}")
        raise UserError(
            f"areal-bus does not start on {host}. Check cluster.setup, wrap and python:{said[-2000:]}"
        )

    def _wait(self, session: str) -> int:
        while _has_session(session) and not self._exit_file.exists():
            time.sleep(0.5)
        if not self._exit_file.exists():
            raise RunFailed("the tmux session was closed before the run ended.")
        if status := int(self._exit_file.read_text()):
            print(f"The run failed. See its windows, or {self._shell.folder.logs}", file=sys.stderr)
        return status

    def _windows(self) -> dict[str, str]:
        shell, exit_file = self._shell, quote(str(self._exit_file))
        controller = "\n".join(shell.controller(bool(self._cluster.hosts), *self._cpu_options(0)))
        other_panes = 'tmux list-panes -s -t "$TMUX_PANE" -F "#D" | grep -vxF "$TMUX_PANE"'
        windows = {
            "controller": [
                *self._run("controller", 0, controller),
                f"status=$?; echo $status >{exit_file}.new; mv {exit_file}.new {exit_file}",
                f"sleep {_EXIT_GRACE_S}",
                '((status)) || tmux kill-session -t "$TMUX_PANE"',
                f"((status == {ssh_script.NO_CONNECTION})) && exit $status  # the run itself may be going on",
                "# A controller that was killed has not told its workers. A trainer takes two Ctrl-Cs.",
                f"for _ in 1 2; do {other_panes} | xargs -I % tmux send-keys -t % C-c; sleep 1; done",
                "exit $status",
            ]
        }
        for node_role in self._plan.node_roles:
            name = self._name(node_role)
            worker = shell.worker(node_role, *self._cpu_options(node_role.node))
            if not node_role.gpus and node_role.role != "reward":
                worker = f"{self._thread_limit(node_role.node)}; {worker}"
            windows[name] = [
                *self._await_the_controller(),
                *self._run(name, node_role.node, worker),
                "(($?)) || exit 0",
                f"[[ -e {exit_file} ]] && exit 1",
                *self._after_a_failure(node_role),
                "exit 1",
            ]
        tap = self._on(0, shell.command("tap") + ' "$address"', "-tt")  # a terminal ends it with its window
        windows["tap"] = [
            *self._await_the_controller(),
            f"until {tap} || [[ -e {exit_file} ]]; do sleep 2; done",
        ]
        head = ["#!/bin/bash", "set -o pipefail", 'tmux set-option -w -t "$TMUX_PANE" remain-on-exit on']
        return {name: "\n".join([*head, *lines]) + "\n" for name, lines in windows.items()}

    def _name(self, node_role: NodeRole) -> str:
        return f"{node_role.role}-{node_role.node}" if self._cluster.node_count > 1 else node_role.role

    def _after_a_failure(self, failed: NodeRole) -> list[str]:
        """Fail the run, unless other windows go on with this role. The trainer needs all its ranks."""
        name, files = self._name(failed), self._shell.files
        stop = self._shell.command("stop", "--error", f"the {name} window failed. See its log.")
        alike = (
            [failed]
            if failed.role == "trainer"
            else [e for e in self._plan.node_roles if e.role == failed.role]
        )
        marks = [quote(str(files / f"{self._name(entry)}.failed")) for entry in alike]
        return [
            f"touch {quote(str(files / f'{name}.failed'))}",
            f"ls {' '.join(marks)} &>/dev/null && " + self._on(0, f'{stop} "$address"'),
        ]

    def _await_the_controller(self) -> list[str]:
        file = quote(str(self._shell.folder.address))
        return [
            f"until [[ -s {file} ]]; do [[ -e {quote(str(self._exit_file))} ]] && exit; sleep 0.2; done",
            f"address=$(<{file})",
            *([f"address=tcp://{quote(host)}:${{address##*:}}"] if (host := self._first_host()) else []),
        ]

    def _first_host(self) -> str | None:
        """The first host's real name behind any ssh alias, or None if other machines could not use it."""
        if not self._cluster.hosts or self._cluster.network:
            return None
        try:
            ssh = [os.path.expanduser(os.path.expandvars(part)) for part in shlex.split(self._cluster.ssh)]  # noqa: PTH111
            settings = subprocess.run(
                [*ssh, "-G", self._cluster.hosts[0]], capture_output=True, text=True, timeout=10
            ).stdout
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return None
        host = re.search(r"^hostname ([\w.-]+)$", settings, re.MULTILINE)
        return host[1] if host and (host[1] not in ("localhost", "127.0.0.1", socket.gethostname())) else None

    def _script(self, command: str) -> str:
        return "\n".join(["address=$1", *self._shell.preamble(), command])

    def _ssh(self, node: int, terminal: str = "-T") -> str:
        return f"{self._cluster.ssh} {_SSH_OPTIONS} {terminal} {quote(self._cluster.hosts[node])}"

    def _on(self, node: int, command: str, terminal: str = "-T") -> str:
        """A command line that runs `command` on that node, after `setup` and with `$address` set."""
        local = f"bash -c {quote(self._script(command))} areal-bus"
        return (
            f'{self._ssh(node, terminal) + " " + quote(local) if self._cluster.hosts else local} "$address"'
        )

    def _run(self, name: str, node: int, command: str) -> list[str]:
        """Lines that run a role on that node, log its output, and leave its exit status in `$?`."""
        log = quote(str(self._shell.folder.logs / f"{name}.log"))
        if not self._cluster.hosts:
            return [f"{self._on(node, command)} 2>&1 | tee -ai {log}"]
        home = f"areal-bus-{self._shell.files.name}-{name}"
        on_the_host = quote(f"bash -c {quote(ssh_script.ON_THE_HOST)} areal-bus {home}")
        secrets = key_variables(self._plan.config) if name.startswith(("controller", "reward")) else []
        return [
            f"secrets={quote(' '.join(secrets))}",
            f"log={log} patience_s={math.ceil(self._plan.config.bus.controller_timeout_s)}",
            f"script={quote(self._script(command))}",
            ssh_script.QUOTED,
            f'remote() {{ {self._ssh(node)} {on_the_host} "$(quoted "$@")"; }}',
            ssh_script.FOLLOW,
            "follow",
        ]

    def _cpu_options(self, node: int) -> list[str]:
        return ["--reward-cpus", str(cpus)] if (cpus := self._plan.reward_cpus(node)) else []

    def _thread_limit(self, node: int) -> str:
        processes = self._plan.computing(node)
        threads = f"($(getconf _NPROCESSORS_ONLN) - {self._plan.reward_cpus(node)}) / {processes}"
        return f"n=$(({threads})); export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-$((n > 0 ? n : 1))}}"


def _has_session(target: str) -> bool:
    return subprocess.run(["tmux", "has-session", "-t", target], capture_output=True).returncode == 0


def _tmux(*arguments: str, text: str = "") -> str:
    done = subprocess.run(["tmux", *arguments], input=text, capture_output=True, text=True)
    if done.returncode:
        raise RunFailed(f"tmux {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()

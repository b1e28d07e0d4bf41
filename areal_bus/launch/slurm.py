"""`areal-bus launch slurm`: one job, with the controller in its batch step and a step for each role."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from shlex import quote

from areal_bus.config.cluster import SlurmOptions
from areal_bus.errors import UserError
from areal_bus.launch import slurm_script
from areal_bus.launch.cluster import ClusterPlan, NodeRole
from areal_bus.launch.jobs import CALLED_OFF, JOB
from areal_bus.launch.node import require_a_sandbox
from areal_bus.launch.shell import Shell, require_program
from areal_bus.observe.text import printable

_SCRIPT = "job.sbatch"
_WARNING_S = 600
_STEP_START_S = 600  # a step that SLURM has no room for fails after this long
# Each of these defaults is left out if the user gives an option that starts with one of its prefixes.
_CONFLICTING_OPTIONS = {"exclusive": ("cpus-per", "oversubscribe"), "mem": ("mem-per",), "gres": ("gpus",)}
_PLACING_OPTIONS = {"nodes", "N", "ntasks", "n", "nodelist", "w", "gres"}
_BESIDE_THE_ROLES = "--overlap --mem=0 --gres=none"
# In the job's log. It runs on to the next line that has a time or a program's name before it.
_ERROR = re.compile(r"^(?:areal-bus: )?(error: .*(?:\n(?!\d|[\w.-]+: ).+)*)", re.MULTILINE)


class SlurmJob:
    def __init__(self, plan: ClusterPlan) -> None:
        self._plan = plan
        self._cluster = plan.config.cluster
        self._shell = Shell(plan.config)
        srun = _normalised(self._cluster.srun)
        if placing := sorted(srun.keys() & _PLACING_OPTIONS):
            raise UserError(f"cluster.srun.{placing[0]}: the launcher places each role. Use cluster.sbatch.")
        self._own_srun_options = list(_flags(srun))

    def require_tools(self) -> None:
        require_program("sbatch", "Launch from a login node, or add --dry-run to see the script.")

    def start(self, wait: bool, needs_sandbox: bool = False) -> int:
        if "\\" in str(self._shell.folder.path) and not self._has_its_own_log():
            raise UserError("output: SLURM cannot write its log to a path with a backslash. Choose another.")
        if needs_sandbox and not (self._cluster.wrap or self._own_srun_options):
            try:
                require_a_sandbox(self._plan.config.sandbox)
            except UserError as error:  # compute nodes often allow what a login node does not
                print(f"warning: the job will fail if its nodes are like this one: {error}", file=sys.stderr)
        self._shell.write({_SCRIPT: self.preview(needs_sandbox)})
        script = self._shell.files / _SCRIPT
        command = ["sbatch", "--parsable", *(["--wait"] if wait else []), str(script)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sbatch:
            assert sbatch.stdout
            job = sbatch.stdout.readline().strip().partition(";")[0]
            if not job:
                raise UserError(f"sbatch refused {script}, for the reason above. Check the cluster section.")
            (self._shell.files / JOB).write_text(f"{job}\n")
            print(job, flush=True)
            print(f"Submitted job {job}. Its logs will be in {self._shell.folder.logs}", file=sys.stderr)
        if sbatch.returncode:
            print(f"Job {job} failed. {self._why_it_failed(job)}", file=sys.stderr)
        return sbatch.returncode

    def _has_its_own_log(self) -> bool:
        return bool(_normalised(self._cluster.sbatch).keys() & {"output", "o"})

    def _why_it_failed(self, job: str) -> str:
        if self._has_its_own_log():
            return "See its log."
        log = self._shell.folder.logs / f"slurm-{job}.log"
        with suppress(OSError):
            *_, error = "", *_ERROR.findall(log.read_text(errors="replace"))
            return "\n".join([f"See {log}", *map(printable, error.splitlines())])
        return f"It did not write {log}. It never started, or its first node cannot see the run folder."

    def preview(self, needs_sandbox: bool = False) -> str:
        shell, folder, directives = self._shell, self._shell.folder, list(self._directives())
        paths = {
            "logs": folder.logs,
            "address_file": folder.address,
            "status_file": folder.status,
            "checkpoints": folder.checkpoint(0).parent,
            "starts": shell.files / "starts",
            "job_file": shell.files / JOB,
            "called_off": shell.files / CALLED_OFF,
        }
        # The options may name a container, outside of which our commands would not run.
        here = f'srun --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" {self._srun(_BESIDE_THE_ROLES)} '
        prefix = here if self._own_srun_options else ""
        *before, controller = shell.controller(True, prefix=prefix)
        outlives_a_node = self._cluster.node_count > 1 and "#SBATCH --no-kill" in directives
        lines = [
            "#!/bin/bash",
            *directives,
            "",
            *shell.preamble(),
            "",
            *(f"{name}={quote(str(path))}" for name, path in paths.items()),
            f"max_restarts={self._plan.config.recovery.max_restarts}",
            f'stop() {{ {prefix}{shell.command("stop")} "$address" "$@"; }}',
            slurm_script.FUNCTIONS + slurm_script.SIZES,
            *([slurm_script.WATCH_THE_FIRST_NODE.strip()] if outlives_a_node else []),
            'rm -f "$address_file"',
            *before,
            f"{controller} &",
            "controller=$!" + slurm_script.AWAIT_THE_ADDRESS,
            *self._require_room(),
            "if [[ $address && ! $halted ]]; then",
            *self._steps(),
            *self._checks(needs_sandbox),
            "elif ! running; then  # it may have lacked what the check looks for",
            f"  {prefix}{shell.check(self._plan, 0, False)}",
            "fi",
            slurm_script.SUPERVISE,
        ]
        return "\n".join(lines)

    def _directives(self) -> Iterator[str]:
        cluster, folder = self._cluster, self._shell.folder
        given = _normalised(cluster.sbatch)
        if given.keys() & {"nodes", "N"}:
            raise UserError("cluster.sbatch.nodes: set cluster.nodes instead.")
        ours: dict[str, str | bool | None] = {
            "job-name": f"areal-bus-{folder.path.name}",
            "nodes": str(cluster.node_count),
            "ntasks-per-node": "1",
            "gres": f"gpu:{cluster.gpus_per_node}" if cluster.gpus_per_node else None,
            "exclusive": True,
            "mem": "0",
            "output": f"{str(folder.logs).replace('%', '%%')}/slurm-%j.log",
            "open-mode": "append",
            "requeue": not given.get("no-requeue"),
            "no-kill": True,
            "signal": f"B:USR1@{_warning_s(given.get('time') or given.get('t'))}",
        }
        for name, prefixes in _CONFLICTING_OPTIONS.items():
            if any(option.startswith(prefixes) for option, value in given.items() if value):
                del ours[name]
        for name, value in (ours | given).items():
            flag = f"-{name}" if len(name) == 1 else f"--{name}"
            if value is True:
                yield f"#SBATCH {flag}"
            elif isinstance(value, str):
                if "\n" in value:
                    raise UserError(f"sbatch option {name} cannot hold a line break.")
                escaped = quote(value.replace("\\", "\\\\"))
                yield f"#SBATCH {flag}{' ' if len(name) == 1 else '='}{escaped}"

    def _steps(self) -> Iterator[str]:
        """A step for each role on each node, so that a node that fails takes no other's workers with it."""
        for role_range in self._plan.role_ranges():
            first = role_range[0]
            # SLURM chooses a step's GPUs, so steps that must share one get them all, and then choose.
            overlaps = first.gpus and self._plan.shares_a_gpu
            count = self._cluster.gpus_per_node if overlaps else len(first.gpus)
            options = self._srun(
                # Without --exact and its own --gres, a step would wait for the others to end.
                f"--exact --mem=0 --cpus-per-task={self._cpus(role_range)}",
                f"--gres=gpu:{count}" if first.gpus else "--gres=none",
                *(["--overlap"] if overlaps else []),
            )
            # SLURM numbers a step's own GPUs from 0.
            worker = self._shell.worker(first if overlaps else first._replace(gpus=range(count)))
            yield _on_each_node(first.node, len(role_range), first.role, options, worker)

    def _checks(self, needs_sandbox: bool) -> Iterator[str]:
        options = self._srun(_BESIDE_THE_ROLES, "--exact --cpus-per-task=1")
        nodes = range(self._cluster.node_count)
        for command, alike in groupby(nodes, lambda node: self._shell.check(self._plan, node, needs_sandbox)):
            first, *others = alike
            yield _on_each_node(first, 1 + len(others), "check", options, command)

    def _srun(self, *options: str) -> str:
        """The user's options come last, and so win."""
        return " ".join([*options, f"--immediate={_STEP_START_S}", *self._own_srun_options])

    def _require_room(self) -> Iterator[str]:
        reason = "the job's $cores cores on a node are too few for its roles. Lower cluster.reward_cpus."
        loads = sorted(set(map(self._load, range(self._cluster.node_count))))
        fits = " && ".join(f"cores >= {_in_cores(grading)} + {computing}" for grading, computing in loads)
        yield f'(({fits})) || fail "{reason}"'
        count = self._cluster.node_count
        yield f'((${{#nodes[@]}} >= {count})) || fail "the run needs {count} nodes, and has: ${{nodes[*]}}"'

    def _cpus(self, role_range: list[NodeRole]) -> str:
        """Reward workers get a fixed number of CPUs, and the other processes split the rest evenly."""
        if role_range[0].role == "reward":
            return f"$(({_in_cores(self._plan.reward_cpus(role_range[0].node))} * threads))"
        grading, computing = map(max, zip(*(self._load(entry.node) for entry in role_range), strict=True))
        return f"$(((cores - {_in_cores(grading)}) * {role_range[0].processes} / {computing} * threads))"

    def _load(self, node: int) -> tuple[int, int]:
        """The node's CPUs for grading, and its number of processes that run a model."""
        return self._plan.reward_cpus(node), self._plan.computing(node)


def _on_each_node(first: int, count: int, name: str, options: str, command: str) -> str:
    return (
        f'for node in "${{nodes[@]:{first}:{count}}}"; do\n'
        f'  step {name} "$node" {options} \\\n    {command}\ndone'
    )


def _normalised(options: SlurmOptions) -> SlurmOptions:
    return {name.lstrip("-").replace("_", "-"): value for name, value in options.items()}


def _flags(options: SlurmOptions) -> Iterator[str]:
    for name, value in options.items():
        flag = f"-{name}" if len(name) == 1 else f"--{name}"
        if value is True:
            yield flag
        elif isinstance(value, str):
            yield f"{flag}{'' if len(name) == 1 else '='}{quote(value)}"


def _in_cores(cpus: int) -> str:
    return f"({cpus} + threads - 1) / threads"


def _warning_s(time_limit: object) -> int:
    """How long before the time limit to start stopping, with a checkpoint. At most a quarter of the limit."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", str(time_limit))
    if not match or match[1]:
        return _WARNING_S
    first, second, third = (int(part or 0) for part in match.groups()[1:])
    seconds = 3600 * first + 60 * second + third if match[4] else 60 * first + second
    return min(seconds // 4, _WARNING_S) or _WARNING_S

"""`areal-bus launch slurm`: one job, with the controller in its batch step and a step for each role."""

import re
import subprocess
import sys
from collections.abc import Iterator
from shlex import quote

from areal_bus.errors import UserError
from areal_bus.launch.cluster import ClusterPlan, NodeRole
from areal_bus.launch.shell import Shell, require_program

_SCRIPT = "job.sbatch"
_WARNING_S = 600
# Each of these defaults is left out if the user gives an option that starts with one of its prefixes.
_CONFLICTING_OPTIONS = {"exclusive": ("cpus-per", "oversubscribe"), "mem": ("mem-per",), "gres": ("gpus",)}


class SlurmJob:
    def __init__(self, plan: ClusterPlan) -> None:
        self._plan = plan
        self._cluster = plan.config.cluster
        self._shell = Shell(plan.config)

    def require_tools(self) -> None:
        require_program("sbatch", "Launch from a login node, or add --dry-run to see the script.")

    def start(self, wait: bool) -> int:
        self._shell.write({_SCRIPT: self.preview()})
        script = self._shell.files / _SCRIPT
        command = ["sbatch", "--parsable", *(["--wait"] if wait else []), str(script)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sbatch:
            assert sbatch.stdout
            job = sbatch.stdout.readline().strip().partition(";")[0]
            if not job:
                raise UserError(f"sbatch refused {script}, for the reason above. Check the cluster section.")
            print(job, flush=True)
            print(f"Submitted job {job}. Its logs will be in {self._shell.folder.logs}", file=sys.stderr)
        return sbatch.returncode

    def preview(self) -> str:
        shell, address = self._shell, quote(str(self._shell.folder.address))
        status = quote(str(shell.folder.status))
        lines = [
            "#!/bin/bash",
            *self._directives(),
            "",
            *shell.preamble(),
            "",
            f"rm -f {address}",
            shell.controller(True) + " &",
            "controller=$!",
            f'stop() {{ {shell.command("stop")} "$address" "$@"; }}',
            "halt() { [[ $address ]] && stop || kill $controller; }",
            "address= requeue=",
            "trap 'requeue=1; halt &' USR1  # the time limit is near",
            "trap '[[ $requeue ]] && scontrol requeue $SLURM_JOB_ID; halt &' TERM",
            "running() { kill -0 $controller 2>/dev/null; }",
            f"while running && [[ ! -s {address} ]]; do sleep 0.2; done",
            "",
            "if running; then",
            f"address=$(<{address})",
            *self._steps(),
            "fi",
            "",
            "while running; do wait $controller; done  # a trap ends a wait early",
            "wait $controller",
            "status=$?",
            "trap '' TERM",
            f"""if [[ $requeue ]] && ! grep -qE '"state":"(finished|failed)"' {status}; then""",
            "  scontrol requeue $SLURM_JOB_ID",
            "fi",
            "exit $status",
        ]
        return "\n".join(lines) + "\n"

    def _directives(self) -> Iterator[str]:
        cluster, folder = self._cluster, self._shell.folder
        given = {name.lstrip("-").replace("_", "-"): value for name, value in cluster.sbatch.items()}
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
            "requeue": "no-requeue" not in given,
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
        yield 'mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")'
        # Nodes may differ, so every step is sized for the smallest.
        yield "cpus=$(tr , '\\n' <<<\"$SLURM_JOB_CPUS_PER_NODE\" | cut -d'(' -f1 | sort -n | head -1)"
        # SLURM rounds a step up to whole cores, and a step that then does not fit would wait for ever.
        yield 'threads=$(sinfo -hN -n "$SLURM_JOB_NODELIST" -o %Z | sort -n | tail -1)'
        yield "cores=$((cpus / threads))"
        yield "unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU"
        yield "unset SLURM_CPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_TRES_PER_TASK"
        yield from self._require_cpus()
        shares_one_gpu = self._cluster.node_count * self._cluster.gpus_per_node == 1
        for role_range in self._plan.role_ranges():
            first, count = role_range[0], len(role_range)
            options = [
                f"--job-name={first.role} --nodes={count} --ntasks={count}",
                f'--nodelist="$(IFS=,; echo "${{nodes[*]:{first.node}:{count}}}")"',
                # Without --exact and its own --gres, a step would wait for the others to end.
                f"--exact --mem=0 --cpus-per-task={self._cpus(role_range)} --kill-on-bad-exit=1",
                f"--gres=gpu:{len(first.gpus)}" if first.gpus else "--gres=none",
                *(["--overlap"] if first.gpus and shares_one_gpu else []),
                "--open-mode=append --output="
                + quote(f"{str(self._shell.folder.logs).replace('%', '%%')}/{first.role}-%N.log"),
            ]
            # SLURM numbers a step's own GPUs from 0.
            worker = self._shell.worker(first._replace(gpus=range(len(first.gpus))))
            failure = f'stop --error "a {first.role} step exited with status $?. See its log."'
            yield f"{{ srun {' '.join(options)} \\\n    {worker} ||\n  {failure}; }} &"

    def _require_cpus(self) -> Iterator[str]:
        reason = "the job's $cores cores on a node are too few for its roles. Lower cluster.reward_cpus."
        for grading, computing in sorted(set(map(self._load, range(self._cluster.node_count)))):
            yield f'((cores >= {_in_cores(grading)} + {computing})) || {{ stop --error "{reason}"; exit 2; }}'

    def _cpus(self, role_range: list[NodeRole]) -> str:
        """Reward workers get a fixed number of CPUs, and the other processes split the rest evenly."""
        if role_range[0].role == "reward":
            return f"$(({_in_cores(self._plan.reward_cpus(role_range[0].node))} * threads))"
        grading, computing = map(max, zip(*(self._load(entry.node) for entry in role_range), strict=True))
        return f"$(((cores - {_in_cores(grading)}) * {role_range[0].processes} / {computing} * threads))"

    def _load(self, node: int) -> tuple[int, int]:
        """The node's CPUs for grading, and its number of generator and trainer processes."""
        return self._plan.reward_cpus(node), self._plan.processes(node, "generator", "trainer")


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

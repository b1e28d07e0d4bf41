"""`areal-bus launch`, through real SLURM, tmux and ssh."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from areal_bus import UserError, load_config
from areal_bus.launch.cluster import plan_cluster
from areal_bus.launch.shell import Shell
from tests.support.daemons import Slurm, Ssh
from tests.support.processes import until
from tests.support.runs import Run

LAUNCH = [sys.executable, Path(__file__).parents[2] / "tools" / "launch.py"]
AWKWARD = """it's "a" $HOME `b` 100%"""
SLURM = pytest.mark.root("ip", "slurmctld", "munged")
# Stands in for CUDA where SLURM hands out devices that do not exist. Roles join and then idle.
FAKE_GPUS = """
import os, sys
if "run" in sys.argv or "run" in sys.orig_argv:
    import asyncio
    from areal_bus.launch import role
    role.visible_gpus = lambda: os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    real = role.role_main
    async def idle(link):
        await link.serve(asyncio.Event().wait(), link._heartbeat)
    role.role_main = lambda name: real(name) if name == "controller" else idle
"""


@pytest.fixture
def run(command, tmp_path, tiny_model):
    return Run(command, tmp_path / AWKWARD, tiny_model)


@pytest.fixture
def slurm(network):
    with Slurm(network) as cluster:
        yield cluster


def site(run, **cluster):
    """Settings under which each role records its host, its arguments, and what `setup` and `env` gave it."""
    record = 'printf "%s|%s|%s|%s\\n" "$(hostname)" "$*" "$FROM_SETUP" "$FROM_ENV" >>"$0"; exec "$@"'
    cluster |= {
        "setup": ["export FROM_SETUP=$((6 * 7))"],
        "wrap": ["sh", "-c", record, str(run.home / "wrapped")],
    }
    cluster["env"] = {"FROM_ENV": AWKWARD, "OMP_NUM_THREADS": 1} | cluster.get("env", {})
    run.config.write_text(yaml.safe_dump(run.settings | {"cluster": cluster}))


def hosts_by_role(run):
    hosts = {}
    for host, arguments, *given in (
        line.split("|") for line in (run.home / "wrapped").read_text().splitlines()
    ):
        assert given == ["42", AWKWARD]
        if "--role" in arguments:
            hosts.setdefault(arguments.partition("--role ")[2].split()[0], []).append(host)
    return {role: sorted(each) for role, each in hosts.items()}


def logs(run):
    return "\n".join(f"{path.name}:\n{path.read_text()}" for path in run.folder.logs.glob("*"))


def placed(*overrides, recipe="quickstart"):
    layout = plan_cluster(load_config(recipe, overrides))
    return layout.config.train.ranks, [(s.role, s.node, s.processes, list(s.gpus)) for s in layout.shares]


def test_three_quarters_of_the_gpus_generate():
    assert placed("cluster={nodes: 2, gpus_per_node: 4}") == (
        2,
        [
            *(("trainer", 0, 2, [0, 1]), ("generator", 0, 2, [2, 3]), ("generator", 1, 4, [0, 1, 2, 3])),
            *(("reward", 0, 1, []), ("reward", 1, 1, [])),
        ],
    )
    assert placed("cluster.gpus_per_node=8", "generator.tensor_parallel=4")[1][1] == (
        "generator",
        0,
        1,
        [4, 5, 6, 7],
    )
    assert placed("cluster.gpus_per_node=8", "train.ranks=5")[0] == 5
    assert placed("cluster.gpus_per_node=4", "generator.workers=1")[1][1] == ("generator", 0, 1, [3])
    assert [placed(recipe=name)[0] for name in ("math-1.5b", "math-7b", "gsm8k-8gpu", "gsm8k-1gpu")] == [
        32,
        48,
        2,
        1,
    ]
    with pytest.raises(UserError, match="leave no node"):
        placed("cluster.gpus_per_node=4", "train.ranks=4")


@pytest.mark.parametrize("launcher", ["tmux", "slurm"])
def test_a_dry_run_prints_valid_shell_and_writes_nothing(run, command, launcher):
    site(run, nodes=2, hosts=["a", "b"], ssh="false", gpus_per_node=8)
    script = command("launch", launcher, run.config, "--dry-run").succeed()
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert script.count("--role generator") == 2 and not run.folder.path.exists()


def test_sbatch_options_arrive_as_they_were_written(run, command):
    run.config.write_text(
        run.config.read_text()
        + "cluster: {sbatch: {time: 24:00:00, account: 0123, mem_per_cpu: 2G, nice: 1}}"
    )
    script = command("launch", "slurm", run.config, "cluster.sbatch.exclusive=false", "--dry-run").succeed()
    options = {line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")}
    assert options > {"--time=24:00:00", "--account=0123", "--mem-per-cpu=2G", "--nice=1"}
    assert not options & {"--exclusive", "--mem=0"}
    undone = command(
        "launch", "slurm", "gsm8k-1gpu", "cluster.sbatch.cpus-per-task=null", "--dry-run"
    ).succeed()
    assert "--exclusive" in undone and "#SBATCH --cpus" not in undone


def test_env_arrives_as_written_and_a_failed_setup_line_ends_the_shell():
    def shown(*overrides):
        preamble = Shell(load_config("quickstart", ["cluster.env={A: on, B: 1.10}", *overrides])).preamble()
        return subprocess.run(
            ["bash", "-c", "\n".join([*preamble, "echo $A $B"])], capture_output=True
        ).stdout

    assert shown("cluster.setup=[cd /]") == b"on 1.10\n"
    assert shown("cluster.setup=[false && true, cd /]") == b""


@SLURM
def test_a_slurm_job_trains_on_three_nodes_and_exits_0(run, slurm):
    site(run, nodes=3, sbatch={"partition": "work", "comment": AWKWARD})
    held = run.eval_set([{"question": "a"}])
    done = slurm.run(*LAUNCH, "slurm", run.config, "train.ranks=2", "generator.workers=2", held, "--wait")
    assert done.returncode == 0, done.stderr + logs(run)
    assert hosts_by_role(run) == {
        "controller": ["n1"],
        "trainer": ["n1", "n2"],
        "generator": ["n1", "n3"],
        "reward": ["n1", "n3"],
    }
    assert len(run.metrics()) == 3 and len(run.evals()) == 2 and run.folder.final.exists()
    assert run.worst_logprob_gap() < 1e-3
    assert f"Comment={AWKWARD}" in slurm.run("scontrol", "show", "job", done.stdout.strip()).stdout


@SLURM
def test_slurm_gives_each_engine_and_rank_its_own_gpu_and_a_failed_step_fails_the_job(run, slurm):
    (run.home / "sitecustomize.py").write_text(FAKE_GPUS)
    site(run, nodes=2, gpus_per_node=3, sbatch={"partition": "work"}, env={"PYTHONPATH": str(run.home)})
    job = slurm.run(*LAUNCH, "slurm", run.config).stdout.strip()

    def joined():
        shown = slurm.run(sys.executable, "-m", "areal_bus", "status", run.folder.path, "--json").stdout
        workers = json.loads(shown)["workers"] if shown else []
        return len(workers) == 9 and sorted(
            (w["role"], w["host"], w["device"]) for w in workers if w["device"] != "cpu"
        )

    found = until(joined)
    assert [(role, host) for role, host, _ in found] == [("generator", "n1")] + [("generator", "n2")] * 3 + [
        ("trainer", "n1")
    ] * 2
    assert {(host, device) for _, host, device in found} == {
        (host, f"cuda:{n}") for host in ("n1", "n2") for n in range(3)
    }
    slurm.run("scancel", "--signal=KILL", f"{job}.0")
    until(lambda: "JobState=FAILED" in slurm.run("scontrol", "show", "job", job).stdout)
    assert "step exited with status" in run.status().error


@SLURM
def test_at_the_time_limits_warning_a_slurm_job_checkpoints_requeues_and_resumes(run, slurm):
    site(run, sbatch={"partition": "work", "time": 20})
    job = slurm.run(
        *LAUNCH, "slurm", run.config, "train.steps=9999", "train.checkpoint_every=9999"
    ).stdout.strip()
    assert "#SBATCH --signal=B:USR1@300" in next(run.folder.launch.glob("*/job.sbatch")).read_text()
    run.wait_for_step(2)
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    until(lambda: "Restarts=1" in slurm.run("scontrol", "show", "job", job).stdout)
    (stopped_at,) = run.folder.numbered("checkpoints")
    run.wait_for_step(stopped_at + 2)
    assert f"resuming after step {stopped_at}" in logs(run) and "replayed" not in logs(run)
    slurm.run("scancel", job)
    until(lambda: not slurm.run("squeue", "-h").stdout)
    assert run.status().state == "stopped" and list(run.folder.numbered("checkpoints")) == [
        len(run.metrics())
    ]


@pytest.mark.programs("tmux")
def test_tmux_has_a_window_for_each_role_and_closes_when_training_ends(run, tmux):
    tmux("new-session", "-d", "-s", "older", "cat")
    site(run)
    arguments = [*LAUNCH, "tmux", run.config, "train.ranks=2", "generator.workers=2", "--wait"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as launch:
        session = launch.stdout.readline().strip()
        assert tmux("list-windows", "-t", session, "-F", "#W").split() == [
            "controller",
            "trainer",
            "generator",
            "reward",
            "tap",
        ]
        assert f"PYTEST_CURRENT_TEST={os.environ['PYTEST_CURRENT_TEST']}" in tmux(
            "show-environment", "-t", session
        )
        until(lambda: "Heartbeat" in tmux("capture-pane", "-p", "-t", f"{session}:tap"))
        assert launch.wait() == 0, logs(run)
    assert len(run.metrics()) == 3 and set(hosts_by_role(run)) == {
        "controller",
        "trainer",
        "generator",
        "reward",
    }
    until(lambda: tmux("list-sessions", "-F", "#S").split() == ["older"])


@pytest.mark.programs("tmux")
def test_a_window_that_fails_ends_the_run_with_a_failure(run, tmux):
    (run.home / "mine.py").write_text("")
    overrides = f"reward.function={run.home}/mine.py:absent", "cluster.gpus_per_node=2"
    assert subprocess.run([*LAUNCH, "tmux", run.config, *overrides, "--wait"]).returncode == 1
    assert run.status().state == "failed" and tmux("list-sessions")


@pytest.mark.root("ip", "sshd", "tmux")
def test_tmux_reaches_its_hosts_by_ssh(run, tmux, network):
    with Ssh(network) as ssh:
        site(
            run,
            hosts=[f"root@{each.address}" for each in ssh.servers],
            ssh=ssh.command,
            env={"HF_HUB_OFFLINE": 1},
        )
        arguments = [*LAUNCH, "tmux", run.config, "train.ranks=2", "generator.workers=2", "--wait"]
        assert subprocess.run([*ssh.desk.prefix(ssh.hosts_file), *arguments]).returncode == 0, logs(run)
    both = ["s1", "s2"]
    assert hosts_by_role(run) == {"controller": ["s1"], "trainer": both, "generator": both, "reward": both}
    assert len(run.metrics()) == 3


def test_a_temperature_that_vllm_refuses_is_refused_before_any_node_is_taken():
    hot = ["output=unused", "rollout.temperature=3"]
    with pytest.raises(UserError, match=r"rollout\.temperature is 3\.0"):
        plan_cluster(load_config("math-7b", [*hot, "generator.engine=vllm"]))
    assert plan_cluster(load_config("math-7b", [*hot, "generator.engine=torch"])).shares

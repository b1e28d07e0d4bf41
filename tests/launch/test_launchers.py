"""`areal-bus launch`, through real SLURM, tmux and ssh."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from areal_bus import UserError, load_config
from areal_bus.bus.keys import ensure_key
from areal_bus.launch import node as node_checks
from areal_bus.launch.cluster import plan_cluster
from areal_bus.launch.shell import Shell
from areal_bus.store import lock
from tests.support.daemons import Slurm, Ssh, processes_of
from tests.support.network import Network
from tests.support.processes import Call, alive, until
from tests.support.runs import Run, questions, write_rows
from tests.support.warm_python import warm_python

LAUNCH = [sys.executable, Path(__file__).parents[2] / "tools" / "launch.py"]
AWKWARD = """it's "a" $HOME `b` 100%"""


def launch(python):
    return [python, "-m", "areal_bus", "launch"]


def needs_slurm(test):
    return pytest.mark.root("ip", "slurmctld", "munged")(pytest.mark.xdist_group("slurm")(test))


def pretend_to_have_gpus():
    """Stands in for CUDA where SLURM hands out devices that do not exist. Workers join and then idle."""
    from areal_bus.cli import run

    async def idle(link):
        await link.serve(asyncio.Event().wait(), link._heartbeat)

    role_main = run.role_main
    run.visible_gpus = lambda: os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    run.role_main = lambda name: role_main(name) if name == "controller" else idle


def hold_up_checkpoints():
    from areal_bus.learning import checkpoints

    def write_when_allowed(state, target, *rest):
        while not any((folder / "may-checkpoint").exists() for folder in target.parents):
            time.sleep(0.05)
        return write(state, target, *rest)

    write, checkpoints.write = checkpoints.write, write_when_allowed


def take_over_quickly():
    lock._LOOK_S = lock._TAKE_OVER_S = 0.5


@pytest.fixture
def run(command, tmp_path, tiny_model):
    return Run(command, tmp_path / AWKWARD, tiny_model)


@pytest.fixture
def runs(command, tmp_path, tiny_model):
    """One for each of SLURM's nodes."""
    return [Run(command, tmp_path / f"{AWKWARD}{number}", tiny_model) for number in range(3)]


@pytest.fixture
def python(request):
    with warm_python(getattr(request, "param", None)) as path:
        yield path


@pytest.fixture(scope="module")
def slurm_cluster():
    with Network() as network, Slurm(network) as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster, python):
    yield slurm_cluster
    slurm_cluster.cancel_all_jobs()
    slurm_cluster.recover()


def site(run, python, **cluster):
    """Settings under which each role records its host, its arguments, and what `setup` and `env` gave it."""
    record = 'printf "%s|%s|%s|%s\\n" "$(hostname)" "$*" "$FROM_SETUP" "$FROM_ENV" >>"$0"; exec "$@"'
    cluster |= {
        "python": str(python),
        "setup": ["export FROM_SETUP=$((6 * 7))", *cluster.get("setup", [])],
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
    return {role: sorted(names) for role, names in hosts.items()}


def logs(run):
    return "\n".join(f"{path.name}:\n{path.read_text()}" for path in run.folder.logs.glob("*"))


@pytest.mark.parametrize("launcher", ["tmux", "slurm"])
def test_a_dry_run_prints_valid_shell_and_writes_nothing(run, launcher):
    site(run, sys.executable, nodes=2, hosts=["a", "b"], ssh="false", gpus_per_node=8)
    script = Call("launch", launcher, run.config, "--dry-run").succeed()
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert script.count("--role generator") == 2 and not run.folder.path.exists()


def test_sbatch_options_arrive_as_they_were_written(run):
    run.config.write_text(
        run.config.read_text()
        + "cluster: {sbatch: {time: 24:00:00, account: 0123, mem_per_cpu: 2G, nice: 1}}"
    )
    script = Call("launch", "slurm", run.config, "cluster.sbatch.exclusive=false", "--dry-run").succeed()
    options = {line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")}
    assert options > {"--time=24:00:00", "--account=0123", "--mem-per-cpu=2G", "--nice=1"}
    assert not options & {"--exclusive", "--mem=0"}
    undone = Call("launch", "slurm", "gsm8k-1gpu", "cluster.sbatch.cpus-per-task=null", "--dry-run").succeed()
    assert "--exclusive" in undone and "#SBATCH --cpus" not in undone


@pytest.mark.programs("sbatch")
def test_a_folder_that_slurm_cannot_log_to_is_refused(run):
    assert "backslash" in Call("launch", "slurm", run.config, f"output={run.home.parent}/a\\b").refuse()


@pytest.mark.slow
def test_env_arrives_as_written_and_a_failed_setup_line_ends_the_shell():
    def shown(*overrides):
        preamble = Shell(load_config("quickstart", ["cluster.env={A: on, B: 1.10}", *overrides])).preamble()
        return subprocess.run(
            ["bash", "-c", "\n".join([*preamble, "echo $A $B"])], capture_output=True
        ).stdout

    assert shown("cluster.setup=[cd /]") == b"on 1.10\n"
    assert shown("cluster.setup=[false && true, cd /]") == b""


@needs_slurm
def test_a_slurm_job_trains_on_three_nodes_and_exits_0(run, slurm, python):
    sbatch = {"partition": "work", "comment": AWKWARD, "export": "SLURM_CONF,PATH,PYTHONPATH"}
    site(run, python, nodes=3, sbatch=sbatch)
    held = run.eval_set([{"question": "a"}])
    done = slurm.run(*launch(python), "slurm", run.config, "train.ranks=2", "generator.workers=2", held)
    assert slurm.await_state(done.stdout.strip(), "COMPLETED", "FAILED") == "COMPLETED", logs(run)
    assert hosts_by_role(run) == {
        "controller": ["n1"],
        "trainer": ["n1", "n2"],
        "generator": ["n1", "n3"],
        "reward": ["n1", "n3"],
    }
    assert len(run.metrics()) == 3 and len(run.evals()) == 2 and run.folder.final.exists()
    assert run.worst_logprob_gap() < 1e-3
    assert f"Comment={AWKWARD}" in slurm.run("scontrol", "show", "job", done.stdout.strip()).stdout


@needs_slurm
@pytest.mark.parametrize("python", [pretend_to_have_gpus], indirect=True)
def test_slurm_gives_each_engine_and_rank_its_own_gpu_and_a_failed_step_fails_the_job(run, slurm, python):
    site(run, python, nodes=2, gpus_per_node=3, sbatch={"partition": "work"})
    job = slurm.run(*launch(python), "slurm", run.config).stdout.strip()

    def joined():
        shown = slurm.run(python, "-m", "areal_bus", "status", run.folder.path, "--json").stdout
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
    slurm.run("scancel", "--signal=KILL", *slurm.steps("trainer"))
    until(lambda: "JobState=FAILED" in slurm.run("scontrol", "show", "job", job).stdout)
    assert "step exited with status" in run.status().error


@needs_slurm
def test_at_the_time_limits_warning_a_slurm_job_checkpoints_requeues_and_resumes(run, slurm, python):
    site(run, python, sbatch={"partition": "work", "time": 20})
    write_rows(run.data, questions(40, grading="slow"))  # which leaves the cores to SLURM
    job = slurm.run(
        *launch(python), "slurm", run.config, "train.steps=9999", "train.checkpoint_every=9999"
    ).stdout.strip()
    assert "#SBATCH --signal=B:USR1@300" in next(run.folder.launch.glob("*/job.sbatch")).read_text()
    run.wait_for_step(2)
    # scancel signals every process of a job, so from here on each must really descend from it.
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    slurm.restart_soon(job, 1)
    (stopped_at,) = run.folder.numbered("checkpoints")
    run.wait_for_step(stopped_at + 2)
    assert f"resuming after step {stopped_at}" in logs(run) and "replayed" not in logs(run)
    slurm.run("scancel", job)
    until(lambda: not slurm.run("squeue", "-h").stdout)
    assert run.status().state == "stopped" and max(run.folder.numbered("checkpoints")) == len(run.metrics())


def hold_after_two_steps(run):
    """Settings for a run of four steps that waits after its second, and the file that lets it go on."""
    gate = run.home / "gate"
    write_rows(run.data, questions(4) + questions(40, gate=str(gate))[4:])
    run.settings["data"]["shuffle"] = False
    run.settings["reward"]["timeout_s"] = 200
    run.settings["train"] |= {"steps": 4, "checkpoint_every": 99}
    run.settings["staleness"] = {"max": 0}
    return gate


def submit(run, slurm, python, *overrides, partition="work", **cluster):
    """The id of a job whose run will wait after two steps, and the file that lets it go on."""
    gate = hold_after_two_steps(run)
    site(run, python, sbatch={"partition": partition}, **cluster)
    done = slurm.run(*launch(python), "slurm", run.config, *overrides)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), gate


def preempt(slurm):
    slurm.run("sbatch", "--nodes=3", "--exclusive", "--partition=urgent", "--wrap=true")


def workers(run, slurm, python):
    shown = slurm.run(python, "-m", "areal_bus", "status", run.folder.path, "--json")
    return json.loads(shown.stdout)["workers"]


def submit_to_each(partitions, runs, slurm, python):
    """Jobs side by side, a node each, whose runs wait after two steps and which stay queued if preempted."""
    jobs = [submit(run, slurm, python, partition=name) for name, run in zip(partitions, runs, strict=True)]
    for run in runs:
        run.wait_for_step(2)
    for name in set(partitions):  # all of which are hidden
        slurm.run("scontrol", "update", f"partition={name}", "state=down")
    return [job for job, _ in jobs]


@needs_slurm
@pytest.mark.parametrize(
    ("partitions", "warns"),
    [(["requeue", "cancel", "cancel-grace"], False), (["cancel", "requeue-grace", "cancel-grace"], True)],
)
def test_a_preempted_job_checkpoints_and_requeues(runs, slurm, python, partitions, warns):
    slurm.reconfigure(*(["SlurmctldParameters=preempt_send_user_signal"] if warns else []))
    jobs = submit_to_each(partitions, runs, slurm, python)
    preempt(slurm)
    for run, job in zip(runs, jobs, strict=True):
        assert slurm.await_state(job) == "PENDING" and slurm.field(job, "Restarts") == "1", logs(run)
        assert run.status().state == "stopped" and list(run.folder.numbered("checkpoints")) == [2]
        assert "error: no controller" not in logs(run)


@needs_slurm
def test_a_job_whose_steps_alone_are_told_of_its_preemption_comes_back_and_finishes(run, slurm, python):
    slurm.reconfigure()
    job, gate = submit(run, slurm, python, partition="requeue-grace", nodes=2)
    run.wait_for_step(2)
    preempt(slurm)
    slurm.restart_soon(job, 1)
    gate.touch()
    assert slurm.await_state(job, "COMPLETED", "FAILED") == "COMPLETED", logs(run)
    assert len(run.metrics()) == 4 and "resuming after step 2" in logs(run) and "replayed" not in logs(run)


@needs_slurm
@pytest.mark.parametrize("python", [hold_up_checkpoints], indirect=True)
def test_a_preempted_job_requeues_if_its_checkpoint_is_slow_but_not_if_its_user_ends_it(runs, slurm, python):
    slurm.reconfigure("SlurmctldParameters=preempt_send_user_signal")
    partitions = ["cancel-brief", "cancel-grace", "cancel-grace"]
    slow, cancelled, stopped = submit_to_each(partitions, runs, slurm, python)
    preempt(slurm)
    until(lambda: all('"stopping"' in run.folder.status.read_text() for run in runs))
    slurm.run("scancel", cancelled)
    stop = runs[2].command("stop", runs[2].folder.path, host=slurm.login)
    stop.wait_for_log(f"job {stopped} will not go on")
    for run, job, state in ((runs[1], cancelled, "CANCELLED"), (runs[2], stopped, "COMPLETED")):
        (run.folder.path / "may-checkpoint").touch()
        assert slurm.await_state(job) == state and slurm.field(job, "Restarts") == "0", logs(run)
    slurm.run("scancel", "--partition=urgent")
    preempt(slurm)  # or SLURM would take up to 30 s to see that the grace time is over
    until(lambda: slurm.field(slow, "Restarts") == "1")
    (runs[0].folder.path / "may-checkpoint").touch()
    assert slurm.await_state(slow) == "PENDING"
    assert [list(run.folder.numbered("checkpoints")) for run in runs] == [[2]] * 3


@needs_slurm
def test_a_job_that_never_reaches_a_checkpoint_does_not_requeue_for_ever(run, slurm, python):
    site(run, python, sbatch={"partition": "work"})
    terminated = """cluster.wrap=[sh, -c, 'case $* in *"role trainer"*) exit 143;; esac; exec "$@"', sh]"""
    job = slurm.run(
        *launch(python), "slurm", run.config, terminated, "recovery.max_restarts=1"
    ).stdout.strip()
    for restarts in (1, 2):
        slurm.restart_soon(job, restarts)
    assert slurm.await_state(job, "COMPLETED", "FAILED") == "FAILED" and slurm.field(job, "Restarts") == "2"
    assert logs(run).count("join with") == 2 and "with no checkpoint after step 0" in logs(run)


@needs_slurm
def test_a_run_that_diverges_fails_its_job_and_says_how_to_go_back(run, slurm, python):
    site(run, python, sbatch={"partition": "work"})
    done = slurm.run(*launch(python), "slurm", run.config, "train.lr=1e38", "--wait")
    assert done.returncode == 1 and "has diverged" in done.stderr and "areal-bus branch" in done.stderr
    assert slurm.field(done.stdout.strip(), "Restarts") == "0"


@needs_slurm
def test_stop_calls_off_a_job_that_is_still_queued(run, slurm, python):
    site(run, python, sbatch={"partition": "work", "hold": True})
    job = slurm.run(*launch(python), "slurm", run.config).stdout.strip()
    Call("stop", run.folder.path).succeed()
    slurm.run("scontrol", "release", job)
    assert slurm.await_state(job, "COMPLETED", "FAILED") == "COMPLETED" and not run.folder.holds_a_run()


@needs_slurm
def test_stop_ends_a_job_whose_controller_is_still_starting(run, slurm, python):
    site(run, python, sbatch={"partition": "work"}, env={"GATE": str(gate := run.home / "gate")})
    late = """cluster.wrap=[sh, -c, 'touch "$GATE.0"; until [ -e "$GATE" ]; do sleep 0.1; done; "$@"', sh]"""
    job = slurm.run(*launch(python), "slurm", run.config, late).stdout.strip()
    until(gate.with_suffix(".0").exists)
    Call("stop", run.folder.path).succeed()
    gate.touch()
    assert slurm.await_state(job) == "COMPLETED" and run.status().state == "stopped", logs(run)


@needs_slurm
def test_a_run_goes_on_without_a_generators_node_and_requeues_without_the_last(run, slurm, python):
    job, gate = submit(run, slurm, python, "train.steps=9999", "bus.lease_s=3", nodes=3)
    run.wait_for_step(2)
    until(lambda: sum(worker["ready"] for worker in workers(run, slurm, python)) == 6)
    slurm.crash("n3")
    until(lambda: "node n3 has failed. The run goes on without its generator" in logs(run))
    gate.touch()
    run.wait_for_step(4)
    assert slurm.field(job, "Restarts") == "0"
    slurm.crash("n2")
    until(lambda: slurm.field(job, "Restarts") == "1")
    assert "requeueing, because node n2 has failed, and the run cannot go on" in logs(run)
    assert run.status().state == "stopped" and max(run.folder.numbered("checkpoints")) == len(run.metrics())


@needs_slurm
def test_a_job_that_loses_a_node_of_its_trainer_requeues(run, slurm, python):
    job, _ = submit(run, slurm, python, "train.ranks=2", nodes=2)
    run.wait_for_step(2)
    slurm.crash("n2")
    assert slurm.await_state(job) == "PENDING" and "cannot go on without its trainer" in logs(run)


@needs_slurm
@pytest.mark.parametrize("python", [take_over_quickly], indirect=True)
def test_a_job_that_loses_the_controllers_node_requeues_and_finishes_on_others(run, slurm, python):
    impatient = "sleep() { command sleep 0.5; }; export -f sleep"
    job, gate = submit(run, slurm, python, nodes=2, setup=[impatient])
    run.wait_for_step(2)
    slurm.crash("n1")
    slurm.restart_soon(job, 1)
    gate.touch()
    assert slurm.await_state(job, "COMPLETED", "FAILED", "CANCELLED") == "COMPLETED", logs(run)
    assert len(run.metrics()) == 4 and hosts_by_role(run)["controller"] == ["n1", "n2"]


@needs_slurm
def test_srun_options_and_the_network_reach_every_role_and_the_controller(run, slurm, python):
    srun = {"export": "ALL,FROM_SRUN=a b", "unbuffered": True}
    site(run, python, nodes=2, srun=srun, network="eth0", sbatch={"partition": "hidden"})
    inside = """cluster.wrap=[sh, -c, '[ "$FROM_SRUN$NCCL_SOCKET_IFNAME" = "a b=eth0" ] && exec "$@"', sh]"""
    done = slurm.run(*launch(python), "slurm", run.config, inside, "--wait")
    assert done.returncode == 0, done.stderr + logs(run)
    assert run.folder.info().address.startswith(f"tcp://{slurm.nodes['n1'].address}:")


@needs_slurm
def test_a_job_fails_with_the_reason_if_a_node_lacks_the_key(run, slurm, python):
    site(run, python, nodes=2, sbatch={"partition": "work"})
    lose = """cluster.wrap=[sh, -c, '[ $(hostname) = n2 ] && export AREAL_BUS_KEY_FILE=/no; exec "$@"', sh]"""
    done = slurm.run(*launch(python), "slurm", run.config, lose, "--wait")
    assert done.returncode == 1 and "node n2: cannot see the bus key /no" in done.stderr, logs(run)
    assert "cannot see the bus key" in run.status().error


@pytest.mark.programs("tmux")
def test_tmux_has_a_window_for_each_role_and_closes_when_training_ends(run, python, tmux):
    tmux("new-session", "-d", "-s", "older", "cat")
    site(run, python)
    write_rows(run.data, questions(40, gate=str(gate := run.home / "gate")))
    arguments = [
        *LAUNCH,
        "tmux",
        run.config,
        "train.ranks=2",
        "generator.workers=2",
        "reward.timeout_s=200",
        "--wait",
    ]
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
        gate.touch()
        assert launch.wait() == 0, logs(run)
    assert len(run.metrics()) == 3 and set(hosts_by_role(run)) == {
        "controller",
        "trainer",
        "generator",
        "reward",
    }
    until(lambda: tmux("list-sessions", "-F", "#S").split() == ["older"])


@pytest.mark.programs("tmux")
def test_a_window_that_fails_ends_the_run_with_a_failure(run, python, tmux):
    (run.home / "mine.py").write_text("")
    overrides = (
        f"reward.function={run.home}/mine.py:absent",
        "cluster.gpus_per_node=2",
        f"cluster.python={python}",
    )
    assert subprocess.run([*launch(python), "tmux", run.config, *overrides, "--wait"]).returncode == 1
    assert run.status().state == "failed" and tmux("list-sessions")


@pytest.mark.programs("tmux")
def test_under_tmux_the_workers_end_when_their_controller_is_killed_for_good(run, python, tmux):
    hold_after_two_steps(run)
    site(run, python)
    subprocess.run([*launch(python), "tmux", run.config, "recovery.max_restarts=0"], check=True)
    run.wait_for_step(2)
    processes = [psutil.Process(worker.pid) for worker in run.status().workers]
    os.kill(run.folder.info().pid, signal.SIGKILL)
    until(lambda: not alive(processes))
    assert len(processes) == 4 and tmux("list-sessions")


def left_on_hosts(run):
    (launch,) = run.folder.launch.iterdir()
    return list(Path("/tmp").glob(f"areal-bus-{launch.name}-*"))


@pytest.mark.root("ip", "sshd", "tmux")
def test_tmux_reaches_its_hosts_by_ssh(run, python, tmux, network):
    with Ssh(network) as ssh:
        site(
            run,
            python,
            hosts=[f"root@{server.address}" for server in ssh.servers],
            ssh=ssh.command,
            env={"HF_HUB_OFFLINE": 1},
        )
        arguments = [*LAUNCH, "tmux", run.config, "train.ranks=2", "generator.workers=2", "--wait"]
        assert subprocess.run([*ssh.desk.prefix(ssh.hosts_file), *arguments]).returncode == 0, logs(run)
        until(lambda: not left_on_hosts(run))
    both = ["s1", "s2"]
    assert hosts_by_role(run) == {"controller": ["s1"], "trainer": both, "generator": both, "reward": both}
    assert len(run.metrics()) == 3


@pytest.mark.root("ip", "sshd", "tmux")
def test_a_tmux_run_outlives_its_ssh_connections_and_ends_with_its_session(run, python, tmux, network):
    def roles():
        shown = run.command("status", run.folder.path, "--json", host=ssh.desk).succeed()
        return sorted(worker["pid"] for worker in json.loads(shown)["workers"])

    with Ssh(network) as ssh:
        gate = hold_after_two_steps(run)
        hosts = [f"root@{server.address}" for server in ssh.servers]
        site(run, python, hosts=hosts, ssh=ssh.command, network="10.88.0.0/24", env={"HF_HUB_OFFLINE": 1})
        subprocess.run([*ssh.desk.prefix(ssh.hosts_file), *LAUNCH, "tmux", run.config, "train.steps=9999"])
        run.wait_for_step(2)
        before = roles()
        ssh.drop_connections()
        gate.touch()
        until(lambda: "version=5" in (run.folder.logs / "controller.log").read_text())
        assert roles() == before and len(before) == 4 and logs(run).count("join with") == 1
        processes = [process for server in ssh.servers for process in processes_of(server)]
        tmux("kill-server")
        until(lambda: len(alive(processes)) == len(ssh.servers))
    assert run.status().state == "stopped" and not left_on_hosts(run)


@pytest.mark.programs("tmux")
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("cluster.env.AREAL_BUS_KEY_FILE=/no/key", "cannot see the bus key /no/key"),
        ("cluster.network=absent0", "cluster.network is absent0, but the IPv4 networks here are lo"),
        ("cluster={hosts: [a], ssh: sh -c 'exit 255'}", "cannot reach a"),
        ("cluster.python=/no/python", "does not start on this machine"),
    ],
)
def test_tmux_starts_nothing_on_nodes_that_are_not_ready(run, python, tmux, setting, message):
    assert message in Call("launch", "tmux", run.config, f"cluster.python={python}", setting).refuse()
    assert not tmux("list-sessions")


def test_a_node_is_checked_for_what_its_own_roles_need(run, monkeypatch):
    def refusal(node, needs_sandbox=False):
        command = shlex.split(shell.check(plan, node, needs_sandbox))
        try:
            node_checks.app(command[command.index("check") :], standalone_mode=False)
        except UserError as error:
            return str(error)

    plan = plan_cluster(load_config(run.config, ["cluster.nodes=2", "sandbox.kind=bubblewrap"]))
    shell, _ = Shell(plan.config), ensure_key()
    assert "cannot see the run folder" in refusal(0) and not refusal(1)  # a generator needs none
    shell.write({})
    monkeypatch.setenv("PATH", "")
    assert not refusal(0, True) and "bwrap is not installed" in refusal(1, True)
    monkeypatch.setattr(node_checks, "key_digest", lambda: "another")
    assert "is not the key of the machine that you launch from" in refusal(1)


def test_an_old_tmux_is_refused(run, monkeypatch):
    (old := run.home / "tmux").write_text("#!/bin/sh\necho tmux 3.0a\n")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(run.home))
    assert "tmux 3.0a, and launching needs tmux 3.1" in Call("launch", "tmux", run.config).refuse()

"""A real SLURM cluster and real ssh servers, on hosts of a `Network`."""

import os
import re
import shutil
import signal
import stat
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.processes import until


def end_with_descendants(pid):
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def processes_of(host):
    """Those in the network namespace that we made for it, even if they have left their parents."""
    listed = subprocess.check_output(["ip", "netns", "pids", host.namespace])
    for pid in map(int, listed.split()):
        with suppress(psutil.NoSuchProcess):
            yield psutil.Process(pid)


def end_processes_of(host):
    processes = list(processes_of(host))[::-1]  # children first, since orphans would be sent SIGCONT
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none can report another's death
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class Daemons:
    def __init__(self, network):
        self.network = network
        self.folder = Path(tempfile.mkdtemp())  # short, because it holds Unix sockets
        self.folder.chmod(0o755)
        self.hosts_file = self.folder / "hosts"
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self._started):
            end_with_descendants(process.pid)
            process.wait()
        for host in self.network.hosts:
            end_processes_of(host)
        shutil.rmtree(self.folder)

    def start(self, host, *command, **options):
        with (self.folder / "log").open("a") as log:
            arguments = [*host.prefix(self.hosts_file), *map(str, command)]
            self._started.append(subprocess.Popen(arguments, stdout=log, stderr=log, **options))
        return self._started[-1]


class Slurm(Daemons):
    """A login host and three nodes. Each node has 8 CPUs and 4 stand-in GPUs, as far as SLURM knows."""

    def __enter__(self):
        folder = self.folder
        self.login, *nodes = (self.network.add(name) for name in ("login", "n1", "n2", "n3"))
        self.network.write_hosts_file(self.hosts_file)
        for index in range(4):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        (folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=folder))
        subprocess.run(["mungekey", "-c", "-k", folder / "munge.key"], check=True)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        self.start(self.login, "munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        until((folder / "munge").exists)
        self.start(self.login, "slurmctld", "-D", env=self.environment)
        self.nodes, self._slurmds = {node.name: node for node in nodes}, {}
        self.boot_nodes()
        return self

    def boot_nodes(self):
        for name, node in self.nodes.items():
            if name not in self._slurmds:
                self._slurmds[name] = self.start(node, "slurmd", "-D", "-N", name, env=self.environment)
        until(lambda: self.run("sinfo", "-h", "-p", "work", "-o", "%t %D").stdout == "idle 3\n", 60)

    def recover(self):
        if len(self._slurmds) < len(self.nodes):
            self.boot_nodes()
            self.reconfigure()  # or SLURM goes on counting a crashed node's memory as taken

    def crash(self, name):
        """Every process of the node dies. SLURM is told, as it would find out after `SlurmdTimeout`."""
        self._slurmds.pop(name)
        end_processes_of(self.nodes[name])
        self.run("scontrol", "update", f"nodename={name}", "state=down", "reason=crashed")

    def reconfigure(self, *lines):
        (self.folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=self.folder) + "\n".join(lines))
        assert self.run("scontrol", "reconfigure").returncode == 0

    @property
    def environment(self):
        ours = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        return ours | {"SLURM_CONF": str(self.folder / "slurm.conf")}

    def field(self, job, name):
        return re.search(rf" {name}=(\S*)", self.run("scontrol", "-a", "show", "job", job).stdout)[1]

    def await_state(self, job, *states):
        """One of these states, or by default any in which the job has no processes."""

        def reached():
            time.sleep(0.2)
            state = self.field(job, "JobState")
            has_processes = state in ("CONFIGURING", "RUNNING", "SIGNALING", "RESIZING", "COMPLETING")
            return (state in states if states else not has_processes) and state

        try:
            return until(reached)
        except AssertionError:
            shown = self.run("squeue", "-a").stdout, self.run("sinfo", "-R").stdout
            raise AssertionError("".join([*shown, (self.folder / "log").read_text()[-6000:]])) from None

    def restart_soon(self, job, restarts):
        """Once it has requeued that often, spare it SLURM's wait of `cred_expire` and a second."""
        until(lambda: time.sleep(0.2) or self.field(job, "Restarts") == str(restarts))
        if self.await_state(job, "PENDING", "RUNNING", "COMPLETED", "FAILED") == "PENDING":
            self.run("scontrol", "update", f"jobid={job}", "starttime=now+1")

    def steps(self, name):
        listed = self.run("squeue", "-ahs", "-o", "%i %j").stdout.splitlines()
        return [line.split()[0] for line in listed if line.split()[1] == name]

    def cancel_all_jobs(self):
        """But for urgent ones, which end by themselves. Cancelling a job as it starts takes `KillWait`."""
        jobs = map(str.split, self.run("squeue", "-ah", "-o", "%i %P").stdout.splitlines())
        self.run("scancel", *(job for job, partition in jobs if partition != "urgent"))
        until(lambda: not self.run("squeue", "-ah").stdout, 60)

    def run(self, *command, **environment):
        return subprocess.run(
            [*self.login.prefix(self.hosts_file), *map(str, command)],
            env=self.environment | environment,
            cwd=self.folder,
            capture_output=True,
            text=True,
        )


class Ssh(Daemons):
    """Two servers that let in one key of their own. `command` reaches them from the host `desk`."""

    def __enter__(self):
        folder = self.folder
        self.desk, *self.servers = (self.network.add(name) for name in ("desk", "s1", "s2"))
        self.network.write_hosts_file(self.hosts_file)
        for name in ("host", "user"):
            subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", folder / name], check=True)
        (folder / "known").write_text("* " + (folder / "host.pub").read_text())
        options = [
            f"AuthorizedKeysFile={folder}/user.pub",
            "StrictModes=no",
            "PidFile=none",
            "PasswordAuthentication=no",
            # Logins are killed at any moment, so they must not run the start-up files of this machine's user.
            f"SetEnv=HOME={folder}",
            "PermitUserRC=no",
        ]
        # sshd insists on an empty /run/sshd, which this mount namespace alone gets.
        script = 'mount -t tmpfs none /run; mkdir /run/sshd; exec "$@"'
        for server in self.servers:
            sshd = shutil.which("sshd"), "-De", "-f", "/dev/null", "-h", folder / "host"
            self.start(server, "sh", "-c", script, "sh", *sshd, *(f"-o{option}" for option in options))
        until(lambda: (folder / "log").read_text().count("listening on 0.0.0.0") == len(self.servers), 30)
        self.command = (
            f"ssh -F /dev/null -i {folder}/user -o UserKnownHostsFile={folder}/known -o BatchMode=yes"
        )
        return self

    def drop_connections(self):
        """Each connection has a process of its own under the server's."""
        connections = [child for server in self._started for child in psutil.Process(server.pid).children()]
        assert connections
        for connection in connections:
            with suppress(psutil.NoSuchProcess):
                connection.kill()


_SLURM_CONF = """\
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
ReturnToService=2
KillWait=30
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n[1-3] CPUs=8 Sockets=1 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=8000 Gres=gpu:4
PartitionName=closed Nodes=ALL Default=YES State=INACTIVE
PartitionName=work Nodes=ALL MaxTime=INFINITE State=UP
PartitionName=hidden Nodes=ALL Hidden=YES
PartitionName=requeue Nodes=ALL Hidden=YES PreemptMode=REQUEUE
PartitionName=requeue-grace Nodes=ALL Hidden=YES PreemptMode=REQUEUE GraceTime=120
PartitionName=cancel Nodes=ALL Hidden=YES PreemptMode=CANCEL
PartitionName=cancel-grace Nodes=ALL Hidden=YES PreemptMode=CANCEL GraceTime=120
PartitionName=cancel-brief Nodes=ALL Hidden=YES PreemptMode=CANCEL GraceTime=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""

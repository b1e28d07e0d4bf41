"""Several hosts on one machine: network namespaces on a bridge, cut off from every real network."""

import ctypes
import os
import socket
import subprocess
from dataclasses import dataclass, replace

_NEW_NET, _NEW_NAME, _NEW_MOUNTS = 0x40000000, 0x04000000, 0x00020000


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@dataclass(frozen=True)
class Host:
    name: str
    namespace: str
    address: str
    hidden: tuple = ()

    def hiding(self, *folders):
        return replace(self, hidden=folders)

    def enter(self):
        """Move this process there. It must have one thread."""
        libc = ctypes.CDLL(None)
        assert libc.setns(os.open(f"/run/netns/{self.namespace}", os.O_RDONLY), _NEW_NET) == 0
        assert libc.unshare(_NEW_NAME | _NEW_MOUNTS) == 0
        socket.sethostname(self.name)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        for folder in self.hidden:
            subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)

    def prefix(self, hosts_file):
        """For a command to run there. nsenter, since `ip netns exec` would hide cgroups from slurmd."""
        prepare = 'hostname "$0"; mount --bind "$1" /etc/hosts; shift; exec "$@"'
        enter = ["nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--uts", "--mount"]
        return [*enter, "bash", "-c", prepare, self.name, str(hosts_file)]

    def sent_bytes(self):
        shown = ["ip", "netns", "exec", self.namespace, "cat", "/sys/class/net/eth0/statistics/tx_bytes"]
        return int(subprocess.check_output(shown))


class Network:
    def __enter__(self):
        self.hosts = []
        self._switch = f"areal-{os.getpid()}-{os.urandom(2).hex()}"
        ip("netns", "add", self._switch)
        ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")
        return self

    def __exit__(self, *_):
        for namespace in (*(host.namespace for host in self.hosts), self._switch):
            ip("netns", "delete", namespace)

    def add(self, name):
        host = Host(name, f"{self._switch}-{name}", f"10.88.0.{len(self.hosts) + 1}")
        ip("netns", "add", host.namespace)
        self.hosts.append(host)
        peer = "peer", "name", "eth0", "netns", host.namespace
        ip("-n", self._switch, "link", "add", f"to-{name}", "type", "veth", *peer)
        self.plug(host, True)
        ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            ip("-n", host.namespace, "link", "set", device, "up")
        return host

    def plug(self, host, plugged):
        """Unplugged, its packets vanish, and neither side is told."""
        bridging = ("master", "bridge0") if plugged else ("nomaster",)
        ip("-n", self._switch, "link", "set", f"to-{host.name}", *bridging, "up")

    def cap_downloads(self, host, rate):
        shaping = "root", "tbf", "rate", rate, "burst", "64kb", "latency", "20ms"
        subprocess.run(
            ["tc", "-n", self._switch, "qdisc", "replace", "dev", f"to-{host.name}", *shaping], check=True
        )

    def write_hosts_file(self, path):
        path.write_text(
            "127.0.0.1 localhost\n" + "".join(f"{host.address} {host.name}\n" for host in self.hosts)
        )
        return path

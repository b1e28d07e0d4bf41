"""A stand-in for the Python interpreter, for scripts that run `python -m areal_bus` many times over.

It hands its arguments, environment, streams and namespaces to a server that has done the imports. The server
forks the command, and the stand-in passes signals on to it and exits with its status.
"""

import ctypes
import json
import os
import select
import socket
import socketserver
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.forking import GRADERS, ROLES, become, fork_children
from tests.support.processes import FORKS

_STAND_IN = """#!{python} -IS
import json, os, signal, socket, sys
server = socket.socket(type=socket.SOCK_SEQPACKET, family=socket.AF_UNIX)
server.connect({address!r})
request = os.getpid(), sys.argv[sys.argv.index("-m") + 1 :], dict(os.environ), os.getcwd()
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda number, _: server.send(bytes([number])))
socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
sys.exit(server.recv(1)[0])
"""


@contextmanager
def warm_python(prepare=None):
    """The stand-in's path. `prepare` is called before any command."""
    with tempfile.TemporaryDirectory() as name, _Server(f"{name}/socket", _Handler) as server:
        python = Path(name) / "python"
        python.write_text(_STAND_IN.format(python=sys.executable, address=server.server_address))
        python.chmod(0o755)
        process = FORKS.Process(target=_serve, args=(server.socket, prepare))
        process.start()
        try:
            yield python
        finally:
            process.kill()
            process.join()


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    socket_type = socket.SOCK_SEQPACKET
    request_queue_size = 64


def _serve(listener, prepare):
    fork_children(GRADERS, ROLES)
    if prepare:
        prepare()
    server = _Server(None, _Handler, bind_and_activate=False)
    server.socket = listener
    server.serve_forever()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        request, streams, *_ = socket.recv_fds(self.request, 1 << 20, 3)
        caller, (module, *arguments), environment, folder = json.loads(request)
        if not (pid := os.fork()):
            _enter_namespaces_of(caller)
            os.chdir(folder)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            become(module, arguments, environment | {"AREAL_BUS_PARENT": str(os.getppid())})
        ended = os.pidfd_open(pid)
        while ended not in select.select([ended, self.request], [], [])[0]:
            if not (number := self.request.recv(1)):
                return  # the stand-in was killed, and the command dies with us
            os.kill(pid, number[0])
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(OSError):
            self.request.send(bytes([status if status >= 0 else 128 - status]))


def _enter_namespaces_of(pid):
    """A `Host` of a `Network` has its own."""
    for kind in ("net", "uts", "mnt"):
        theirs = Path(f"/proc/{pid}/ns/{kind}")
        if theirs.readlink() != Path(f"/proc/self/ns/{kind}").readlink():
            with theirs.open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

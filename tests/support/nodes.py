"""Making one process behave as on another node of a cluster."""

import fcntl
import os
import socket


def as_a_node(flock="local", host=None):
    """For `prepare`. `flock` is "local" for locks that no other process sees, or the errno of every call."""

    def lock(*_):
        if flock != "local":
            raise OSError(flock, os.strerror(flock))

    fcntl.flock = lock
    if host:
        socket.gethostname = lambda: host

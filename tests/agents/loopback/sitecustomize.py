"""On an agent's PYTHONPATH, this notes each host that it tries to reach, and lets it reach only loopback."""

import atexit
import gc
import os
import sys
from pathlib import Path


def only_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host, port = arguments[:2]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host, port = arguments[1][:2]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    with Path(os.environ["HOSTS_FILE"]).open("a") as file:
        file.write(f"http://{host}:{port}\n")
    if host != "127.0.0.1":
        raise PermissionError(f"an agent tried to reach {host}")


sys.addaudithook(only_loopback)
gc.disable()  # collecting takes a third of the time in which these libraries are imported and exit
atexit.register(gc.freeze)

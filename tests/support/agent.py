"""An agent for `rollout.command`, which runs its row's `does` as Python."""

import http.client
import json
import os
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

row = json.load(sys.stdin)
scratch = Path(os.environ["AREAL_BUS_SCRATCH"])


def call(messages=None, **fields):
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    body = json.dumps({"model": "any", "messages": messages or row["messages"], **fields})
    connection = http.client.HTTPConnection(url.netloc)
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    connection.request("POST", f"{url.path}/chat/completions", body, headers)
    reply = json.load(connection.getresponse())
    if "error" in reply:
        raise RuntimeError(reply["error"]["message"])
    return reply["choices"][0]["message"]["content"]


def leave_a_daemon():
    """In a session of its own, with no parent and no environment. It holds our pipes, and ignores SIGTERM."""
    ready, writer = os.pipe()
    if not (child := os.fork()):
        os.setsid()
        if not os.fork():
            os.dup2(writer, 9)
            os.execve("/bin/sh", ["sh", "-c", "trap '' TERM; echo $$ >&9; exec /bin/sleep 600"], {})
        os._exit(0)
    os.waitpid(child, 0)
    with open(Path(row["notes"], "pids"), "a") as file:  # noqa: PTH123
        file.write(f"{os.getpid()} {os.getppid()} {os.read(ready, 99).decode()}")


def hang():
    time.sleep(600)


exec(row["does"])

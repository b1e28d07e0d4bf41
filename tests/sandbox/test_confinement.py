"""What a program in the sandbox can and cannot do."""

import os
import socket

import pytest

from areal_bus.bus.keys import ensure_key, key_file
from tests.support.sandboxes import KINDS, strict_sandbox

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=KINDS)
def sandbox(request):
    with strict_sandbox(request.param) as started:
        yield started


def test_a_program_reaches_no_file_listener_process_or_secret(sandbox, tmp_path, monkeypatch):
    ensure_key()
    (mine := tmp_path / "mine.txt").write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tries = [
            f"open({str(mine)!r}).read()",
            f"open({str(mine)!r}, 'w')",
            f"os.truncate({str(mine)!r}, 0)",
            f"os.unlink({str(mine)!r})",
            f"os.listdir({str(tmp_path)!r})",
            f"open({str(key_file())!r}).read()",
            f"open('/proc/{os.getpid()}/environ').read()",
            f"socket.create_connection({listener.getsockname()})",
            "socket.socket(socket.AF_UNIX)",
            f"os.kill({os.getpid()}, 0)",
            "os.fork()",
        ]
        for attempt in tries:
            outcome = sandbox.run(f"import os, socket\ntry: {attempt}\nexcept OSError: print('refused')", "")
            assert outcome == ("refused\n", 0, None), attempt
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert mine.read_text() == "private"
    assert "XDG_CONFIG_HOME" not in sandbox.run("import os; print(os.environ)", "").output


def test_a_tool_shows_output_errors_and_the_last_value(sandbox):
    assert sandbox.run("print(1)\n6 * 7", "", as_a_tool=True).output == "1\n42\n"
    assert "ZeroDivisionError" in sandbox.run("1 / 0", "", as_a_tool=True).output

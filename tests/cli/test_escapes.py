"""No text of a user's can control the terminal."""

import json
import shlex
import subprocess
import sys

import pytest

from areal_bus.observe.progress import result_lines
from areal_bus.observe.scripts import printable_script
from areal_bus.observe.terminal import console
from areal_bus.store.folder import RunFolder
from areal_bus.system.escapes import escaping_output, printable
from tests.support.runs import write_rows

NAME = "it's\x1b]0;title\x07\x1b[2J\r\x9b\u202e\U000e0001\x7f é"


def test_all_that_is_printed_is_escaped_and_json_keeps_its_meaning(capsys):
    with escaping_output():
        print(json.dumps({NAME: NAME}, ensure_ascii=False))
        sys.stderr.writelines([NAME, "\n"])
    out, err = capsys.readouterr()
    assert printable(out + err) == out + err and "é" in err
    assert json.loads(out) == {NAME: NAME}


def test_live_views_and_progress_bars_still_draw(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with escaping_output():
        console().show_cursor(False)
        sys.stderr.write("\r 5%")
        sys.stderr.write("\x1b[A\x1b[A")
    assert capsys.readouterr() == ("\x1b[?25l", "\r 5%\x1b[A\x1b[A")


def test_the_closing_lines_are_one_printable_line_each(tmp_path):
    folder = RunFolder(tmp_path / f"{NAME}\n")
    folder.path.mkdir()
    write_rows(
        folder.evals, [{"set": f"{NAME}\n", "step": 0, "accuracy": 1, "stderr": 0, "tasks": 1, "setup": ""}]
    )
    lines = list(result_lines(folder))
    assert len(lines) == 2 and all(line.isprintable() and "\\x1b[2J" in line for line in lines)


def test_a_shown_script_does_what_the_script_does():
    show = f"printf '%s\\n' {shlex.quote(NAME)}"
    script = f"""# it's {NAME}\n{show}\nbash -c {shlex.quote(show)}\necho "{NAME}" a\x1bb \\\x1b $#\n"""
    shown = printable_script(script)
    printed = [subprocess.check_output(["bash", "-c", text]) for text in (script, shown)]
    assert printed[0] == printed[1] and printed[0].count(NAME.encode()) == 3
    assert printable(shown) == shown


@pytest.mark.parametrize("launcher", ["slurm", "tmux"])
def test_a_dry_run_shows_no_escape(call, launcher):
    out, err = call("launch", launcher, "quickstart", f"output={NAME}", "--dry-run")
    assert printable(out + err) == out + err and "$'\\x1b'" in out and "u001b" not in out
    assert ("sbatch's command line: --output=" in out) == (launcher == "slurm")
    subprocess.run(["bash", "-n"], input=out.encode(), check=True)


def test_a_note_on_stderr_shows_no_escape(call, tmp_path):
    rows = write_rows(tmp_path / f"{NAME}.jsonl", [{"question": "why", "answer": "1"}, {"answer": "2"}])
    err = call("data", rows, "data.bad_rows=skip").err
    assert "title" in err and printable(err) == err

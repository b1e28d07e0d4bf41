"""What a confined process does: run a program, serve one to its tests, be those tests, or call a scorer.

File 3 holds the job. Files 4 and 5 join a served program to its tests, and the tests report on file 6.
"""

import ast
import atexit
import json
import os
import sys
import traceback
import types
import warnings

from .calls import run_calls
from .judges import supply_names
from .scripts import find_own_fault, run_script
from .served import serve_program
from .substitutes import replace_for_a_contest, replace_threads

_REPORT = 6


def run() -> int:
    with open(3, encoding="utf-8") as file:
        job = json.load(file)
    warnings.simplefilter("ignore")
    sys.argv = ["solution.py"]
    sys.set_int_max_str_digits(0)
    replace_threads()
    if "gym" in job:
        sys.modules[f"{__package__}.gym"].run(job)  # which the launcher has imported
        return 0
    if "cases" in job:
        run_calls(job, _REPORT)
        return 0
    if "script" in job:
        verdict = find_own_fault(job) if job.get("alone") else run_script(job)
        os.write(_REPORT, verdict.encode(errors="replace"))
        return 0
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    if "sources" in job:
        serve_program(job["setup"], job["sources"])
        return 0
    if not job["as_a_tool"]:
        supply_names(job["program"])
        replace_for_a_contest(job["program"])
    return _run_as_main(job["program"], job["as_a_tool"])


def _run_as_main(source: str, as_a_tool: bool) -> int:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    status = 0
    try:
        tree = ast.parse(source, "<program>")
        last = tree.body.pop() if as_a_tool and tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "<program>", "exec"), vars(module))
        if last:  # shown as at a prompt, which is what models expect of a tool
            exec(compile(ast.Interactive([last]), "<program>", "single"), vars(module))
    except SystemExit as request:
        status = int(request.code not in (None, 0))
    except BaseException as error:
        status = 1
        sys.stdout.flush()
        os.write(2, "".join(traceback.format_exception_only(error)).encode(errors="replace"))
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__):
        if stream and not getattr(stream, "closed", False):
            stream.flush()
    return status

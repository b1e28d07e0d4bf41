"""Test every family of models, and write the results into the table in docs/models.md.

usage: python -m tools.families_table [PYTEST ARGUMENT...]

A test marked `table(column=...)` fills that column's cell for its parameter `family`. A cell whose tests did
not run keeps its last result, from tests/families/results.json.
"""

import json
import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).parents[1]
PAGE, RESULTS = ROOT / "docs/models.md", ROOT / "tests/families/results.json"
COLUMNS = {
    "path": "Layers, as `check` finds them",
    "training": "Packed logprobs and gradients",
    "torch": "Swap, torch",
    "vllm": "Swap, vLLM",
    "final": "`final/`",
    "images": "Images, torch",
    "images_vllm": "Images, vLLM",
}
PASSED, FAILED, CPU = "yes", "**fails**", "CPU"
_TABLE = re.compile(r"(?s)(<!-- `make families` writes this table. -->\n).*?(?=\n<!-- End of the table. -->)")
Cell = dict[str, str]  # its "text", and the "device" that it ran on, if it did
Results = dict[str, dict[str, Cell]]  # by family and column


class Recorder:
    """A plugin for pytest. Of several tests for one cell, a failure outranks a skip, and that a pass."""

    def __init__(self) -> None:
        self.results: Results = {}
        self._ranks: dict[tuple[str, str], int] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any) -> Generator[None, Any, Any]:
        report = yield
        if (marker := item.get_closest_marker("table")) and (report.when == "call" or not report.passed):
            family, column = item.callspec.params["family"], marker.kwargs["column"]
            rank = ("passed", "skipped", "failed").index(report.outcome)
            if rank > self._ranks.get((family, column), -1):
                self._ranks[family, column] = rank
                self.results.setdefault(family, {})[column] = _cell(report, dict(item.user_properties))
        return report


def _cell(report: Any, properties: dict[str, Any]) -> Cell:
    """A test may record a "cell" to show if it passes, and that it ran "on_gpu"."""
    if report.skipped:
        reason = getattr(report, "wasxfail", None) or report.longrepr[2].removeprefix("Skipped: ")
        return {"text": f"no: {reason}"}
    import torch

    device = torch.cuda.get_device_name() if properties.get("on_gpu") else CPU
    return {"text": properties.get("cell", PASSED) if report.passed else FAILED, "device": device}


def table(results: Results) -> str:
    from tests.support.zoo import ZOO

    rows = [["Family", *COLUMNS.values(), "Run on"], ["---"] * (len(COLUMNS) + 2)]
    for name, family in ZOO.items():
        cells = results.get(name, {})
        texts = [
            cells[column]["text"] if column in cells else _blank(column, family.has_towers)
            for column in COLUMNS
        ]
        gpus = sorted({cell.get("device", CPU) for cell in cells.values()} - {CPU})
        rows.append([family.title, *texts, " and ".join([CPU, *gpus]) if gpus else f"{CPU} only"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _blank(column: str, has_towers: bool) -> str:
    return "text only" if column.startswith("images") and not has_towers else "not run"


def page_with(results: Results) -> str:
    page, count = _TABLE.subn(lambda found: found[1] + table(results), PAGE.read_text())
    if count != 1:
        raise SystemExit(f"{PAGE} lacks the comments around its table.")
    return page


def stored_results() -> Results:
    return dict(json.loads(RESULTS.read_text())) if RESULTS.exists() else {}


def main(arguments: list[str]) -> int:
    recorder = Recorder()
    status = pytest.main(["--families", "-m", "families or table", *arguments], plugins=[recorder])
    results = stored_results()
    for family, cells in recorder.results.items():
        results.setdefault(family, {}).update(cells)
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    PAGE.write_text(page_with(results))
    return int(status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

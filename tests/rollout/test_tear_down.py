"""What a workflow's tear-down is told, and what becomes of its errors."""

import asyncio
from contextlib import nullcontext

import pytest
from structlog.testing import capture_logs

from areal_bus.rollout.workflows import open_workflow

WORKFLOW = """
class Judged:
    async def __call__(self, episode): ...
    async def __aenter__(self): ...
    async def __aexit__(self, kind, error, traceback):
        self.told = kind
        assert not self.fails, "cannot close the judge"

judged = Judged()
"""


@pytest.mark.parametrize(
    ("ending", "told", "fails"),
    [
        (None, None, False),
        (asyncio.CancelledError, None, False),
        (asyncio.CancelledError, None, True),
        (OSError, OSError, False),
    ],
)
async def test_the_end_of_a_run_is_no_error_and_a_failed_tear_down_is_logged(tmp_path, ending, told, fails):
    (file := tmp_path / "judged.py").write_text(f"{WORKFLOW}# {tmp_path}")
    with capture_logs() as lines, pytest.raises(ending) if ending else nullcontext():
        async with open_workflow(f"{file}:judged") as workflow:
            workflow.fails = fails
            if ending:
                raise ending
    assert workflow.told is told
    assert [line["event"] for line in lines] == ["the workflow's tear-down failed"] * fails

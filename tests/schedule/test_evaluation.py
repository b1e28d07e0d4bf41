"""An evaluation's figures."""

import pytest

from areal_bus.schedule.evaluation import score


def test_evaluation_figures_leave_out_what_could_not_be_graded():
    figures = score([[1.0, 0.0], [0.0, 0.0], [1.0, None], [None, None], []])
    assert figures == pytest.approx(
        {
            "accuracy": 0.5,
            "stderr": 0.5 / 3**0.5,
            "pass_at_k": 2 / 3,
            "pass_at_k_stderr": 1 / 3,
            "tasks": 3,
            "skipped_tasks": 2,
            "grading_errors": 3,
        }
    )

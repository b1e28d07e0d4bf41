"""One run on tasks of every public layout."""

from areal_bus.config.load import default_config
from areal_bus.data.rows import read_rows
from tests.support.data_files import SHARED_FILES
from tests.support.runs import write_rows


def test_every_public_layout_trains_in_one_mixed_run(run, shared_data):
    settings = default_config([]).data
    files = (read_rows(str(shared_data / name), settings) for name in SHARED_FILES)
    write_rows(run.data, [min(rows, key=lambda row: len(row.as_json)).columns for rows in files])
    run.finish(
        "reward.function=auto",
        f"train={{steps: 1, batch_size: {len(SHARED_FILES)}}}",
        "rollout={max_prompt_tokens: 2000, group_size: 2}",
    )
    assert [(row["samples"], row["grading_errors"], row["dropped"]) for row in run.metrics()] == [
        (2 * len(SHARED_FILES), 0, {})
    ]

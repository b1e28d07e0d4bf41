"""Sources of tasks other than files."""

import re

import pytest

from areal_bus import UserError
from areal_bus.config.load import default_config
from areal_bus.data.dataset import DataSet
from areal_bus.data.sources.builtin import word_problems
from tests.support.data_files import EXPECTED, ROWS, read
from tests.support.runs import write_rows


@pytest.mark.slow
def test_a_hugging_face_data_set_gives_the_split_that_suits(tmp_path, monkeypatch):
    assert default_config(["data.train=openai/gsm8k:main"]).data.train == "hf:openai/gsm8k:main"
    # The library reads its variables on import, which an earlier test may have done.
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    write_rows(folder / "train.jsonl", ROWS)
    write_rows(folder / "test.jsonl", ROWS[1:])
    assert read(f"hf:{folder}") == EXPECTED and read(f"hf:{folder}::test") == EXPECTED[1:]
    assert (tmp_path / "cache").is_dir()
    assert len(DataSet(f"hf:{folder}", default_config([]), held_out=True)) == 1
    with pytest.raises(UserError, match="name one of its splits"):
        read(f"hf:{folder}::dev")
    with pytest.raises(UserError, match="did not provide it"):
        read("nobody/absent")


def test_no_built_in_calculation_is_in_both_splits():
    def calculations(split):
        return {(*sorted(re.findall(r"\d+", row["question"])), row["answer"]) for row in word_problems(split)}

    assert len(calculations("test")) > 40 and not calculations("test") & calculations("train")

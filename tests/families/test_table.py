"""The table in docs/models.md says what the tests found."""

from tests.support.zoo import ZOO
from tools.families_table import FAILED, PAGE, Recorder, page_with, stored_results, table

pytest_plugins = ["pytester"]


def test_the_table_is_that_of_the_last_results_and_has_every_family():
    results, advice = stored_results(), "run: make families"
    assert results.keys() == ZOO.keys(), advice
    assert PAGE.read_text() == page_with(results), advice
    assert "not run" not in table(results) and FAILED not in table(results), advice


def test_a_failure_and_a_skip_reach_their_cells(pytester):
    pytester.makepyfile(
        """
        import pytest

        @pytest.mark.table(column="vllm")
        @pytest.mark.parametrize("attempt", [0, 1])
        @pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
        def test_it(family, attempt):
            if family == "qwen2":
                pytest.skip("it has no kernel")
            assert family == "llama" or attempt
        """
    )
    pytester.inline_run("-p", "no:asyncio", plugins=[recorder := Recorder()])
    assert recorder.results == {
        "llama": {"vllm": {"text": "yes", "device": "CPU"}},
        "qwen2": {"vllm": {"text": "no: it has no kernel"}},
        "qwen3": {"vllm": {"text": FAILED, "device": "CPU"}},
    }


def test_a_row_names_the_gpu_that_it_ran_on():
    rows = table({"llama": {"torch": {"text": "yes", "device": "NVIDIA H100"}}}).splitlines()
    assert [row.split(" | ")[0] for row in rows if row.endswith("| CPU and NVIDIA H100 |")] == ["| Llama"]
    assert sum(row.endswith("| CPU only |") for row in rows) == len(ZOO) - 1

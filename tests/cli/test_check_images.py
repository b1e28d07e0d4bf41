"""`areal-bus check` shows a prompt with images readably, and counts their tokens."""

import pytest

from tests.support.runs import write_rows
from tests.support.vision import checkpoint, picture

pytestmark = pytest.mark.slow


def test_an_image_is_a_word_in_the_prompt_and_its_tokens_are_counted(run, call, tmp_path):
    model = f"model={checkpoint('idefics3', tmp_path / 'model')}"
    (run.home / "a.png").write_bytes(picture() + bytes(3_000_000))
    write_rows(run.data, [{"question": "How many?", "image": "a.png", "answer": "16"}])
    report = call("check", run.config, model, "rollout.max_prompt_tokens=40").out
    assert "20 of them for images):\n  | <|im_start|>User:[image]How many?<end_of_utterance>\n" in report
    assert "rollout.max_prompt_tokens is 40. images.processor decides how many an image takes." in report
    assert "GB, with 3 MB for the rows' images" in report
    whole = "images.processor={do_image_splitting: false}"
    report = call("check", run.config, model, whole, "algorithm.preset=sft", "data.response_key=answer").out
    assert "<global-img>[image]<fake_token_around_image>How many?" in report
    assert "  +  16<end_of_utterance>" in report
    refusal = call("check", run.config, model, "images.processor={do_splitting: false}", status=2).err
    assert "Did you mean do_image_splitting?" in refusal


@pytest.mark.parametrize("algorithm", [[], ["algorithm.preset=sft", "data.response_key=answer"]])
def test_a_task_whose_image_the_processor_refuses_is_skipped_as_in_a_run(run, call, tmp_path, algorithm):
    for name, size in (("line", (402, 2)), ("square", (56, 56))):
        (run.home / f"{name}.png").write_bytes(picture(size=size))
    write_rows(
        run.data, [{"question": "?", "image": f"{name}.png", "answer": "1"} for name in ("line", "square")]
    )
    report = call("check", run.config, f"model={checkpoint('qwen3_vl', tmp_path / 'model')}", *algorithm).out
    (warning,) = (line for line in report.splitlines() if "will be skipped" in line)
    assert warning.startswith("warning: 1 of 2 ") and "task 1: one of its images" in warning
    assert "402 x 2 pixels" in warning

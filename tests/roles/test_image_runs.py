"""Whole runs on rows with images, whose episodes add images of their own."""

from collections import Counter
from pathlib import Path

import pytest

from areal_bus.config.load import load_config
from areal_bus.controller.resuming import gather_inputs
from areal_bus.store.kept_images import digests_in, files_of_groups, image_files, write_image
from tests.release.describe import unpack
from tests.support import vision
from tests.support.forking import fork_roles
from tests.support.processes import Call, until
from tests.support.runs import WORKERS, Run, read_rows, succeed, write_rows

WHOLE_IMAGES = "images.processor={do_image_splitting: false}"
CODE = """
import PIL.Image

async def look_again(episode):
    await episode.generate()
    await episode.tell(PIL.Image.new("RGB", (40, 40), "red"))
    return await episode.grade(await episode.generate())

def wide(response, image):
    return image.width + len(set(response)) / 100
"""


def test_each_image_crosses_once_and_outlasts_the_controller(command, tmp_path):
    run = Run(command, tmp_path / "a run", vision.checkpoint("idefics3", tmp_path / "model"))
    widths = {vision.image(row, (40 + row, 40)): 40 + row for row in range(40)}
    for image in widths:
        (run.home / f"{image.digest}.png").write_bytes(image.data)
    write_rows(run.data, [{"question": "What is it?", "image": f"{image.digest}.png"} for image in widths])
    (code := run.home / "mine.py").write_text(CODE)
    settings = [f"rollout.workflow={code}:look_again", f"reward.function={code}:wide", "bus.heartbeat_s=0.3"]
    settings += ["rollout.max_new_tokens=200", "rollout.max_turn_tokens=4", "rollout.group_size=2"]
    settings += ["train.steps=6", "train.checkpoint_every=1", "keep.rollouts=1", "keep.checkpoints.best=0"]
    controller = run.controller(*settings)
    tap = command("tap", run.folder.path, "--json")
    until(lambda: tap.out)
    workers = [run.worker(role) for role in WORKERS]
    run.wait_for_step(1)
    controller.kill()
    seen = read_rows(tap.out.rpartition("\n")[0])
    succeed([run.controller(*settings), *workers])

    asked = {(row["source"], row["digest"], row["key"]) for row in seen if row["event"] == "ReadImage"}
    assert set(Counter(ask[:2] for ask in asked).values()) == {1}
    assert len({row["key"] for row in seen if row["event"] == "KeepImage" and "bytes" in row}) == 1
    by_digest = {image.digest: width for image, width in widths.items()}
    for answer in (answers := run.rollouts()):
        of_the_row, added = map(Path, answer["images"])
        assert int(answer["reward"]) == by_digest[of_the_row.name] and added.is_file()
    kept = {digest for digest, _ in image_files(run.folder)}
    assert answers and kept == set().union(*map(digests_in, files_of_groups(run.folder))) and len(kept) < 12


def test_a_teacher_that_meets_an_image_ends_the_run_and_says_why(command, tmp_path):
    """It takes none of the student's image settings, which its own files could not follow."""
    student, teacher = (vision.checkpoint("idefics3", tmp_path / name) for name in ("student", "teacher"))
    (teacher / "preprocessor_config.json").write_text("damaged")
    run = Run(command, tmp_path / "a run", student)
    (code := run.home / "mine.py").write_text(CODE)
    settings = [f"rollout.workflow={code}:look_again", f"teacher.model={teacher}", "algorithm.preset=distill"]
    settings += ["rollout.max_new_tokens=200", "rollout.max_turn_tokens=4", WHOLE_IMAGES]
    controller = run.start(*settings)["controller"]
    run.worker("teacher")
    assert controller.wait() and "an episode has images, and a teacher reads only text" in controller.err
    assert not run.metrics()


def test_a_resume_may_change_the_limits_on_images_but_not_how_they_are_read(command, tmp_path):
    run = Run(command, tmp_path / "a run", vision.checkpoint("idefics3", tmp_path / "model"))
    run.controller().kill()
    Call("check", run.config, "images.max_mb=1", "images.max_pixels=1000").succeed()
    refusal = Call("check", run.config, WHOLE_IMAGES, "images.train_tower=true").refuse()
    assert "holds a run with a different images.processor and images.train_tower" in refusal


def test_a_run_from_before_the_image_settings_had_their_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path))
    gather_inputs(load_config("stopped.yaml", ["images.processor={}", "images.train_tower=false"]))
    refusal = Call("check", "stopped.yaml", "images.train_tower=true").refuse()
    assert "holds a run with a different images.train_tower" in refusal


@pytest.mark.parametrize("mistake", ["images.train_tower=true", "images.processor={do_splitting: false}"])
def test_a_run_that_failed_of_a_wrong_image_setting_resumes_without_it(
    command, tmp_path, tiny_model, mistake
):
    model = tiny_model if "tower" in mistake else vision.checkpoint("idefics3", tmp_path / "model")
    run = Run(command, tmp_path / "a run", model)
    failed = command("train", run.config, mistake, prepare=(fork_roles,))
    assert failed.wait() and mistake.partition("=")[0] in failed.err and run.folder.run_info.exists()
    Call("check", run.config).succeed()
    if "processor" in mistake:
        write_image(run.folder, vision.image())
        assert "a different images.processor" in Call("check", run.config).refuse()

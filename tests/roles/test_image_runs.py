"""A whole run on rows with images, whose episodes add images of their own."""

from collections import Counter
from pathlib import Path

from areal_bus.store.kept_images import digests_in, files_of_groups, image_files
from tests.support import vision
from tests.support.processes import until
from tests.support.runs import WORKERS, Run, read_rows, succeed, write_rows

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

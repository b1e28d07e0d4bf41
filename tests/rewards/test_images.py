"""A reward that asks for a row's images gets them, and no other causes a transfer."""

import json

import pytest
import uvloop

from areal_bus.config.load import default_config
from areal_bus.data.image_library import LocalImages
from areal_bus.events import Grade
from areal_bus.rewards.images import WantedImages, opened_images
from tests.support.data_files import from_rows, save
from tests.support.graders import running_pool
from tests.support.vision import image, picture

COLUMN = {"question": "How wide?", "image": "a.png", "answer": 1}
PARTS = {"prompt": [{"role": "user", "content": [{"image": "a.png"}, {"image": "b.png"}]}], "answer": 1}


@pytest.mark.parametrize(
    ("row", "source", "reward"),
    [
        (COLUMN, "def mine(response, image): return image.width", 30),
        (COLUMN, "def mine(completions, **row): return [one.width for one in row['image']]", 30),
        (PARTS, "def mine(response, images): return images[0].width - images[1].width", 10),
        (COLUMN, "def mine(response, **row): return 0", 0),
    ],
)
def test_a_reward_gets_the_images_that_it_names(row, source, reward, tmp_path):
    for name, width in (("a.png", 30), ("b.png", 20)):
        save(tmp_path / name, picture(size=(width, 8)))
    setting = f"reward.function={save(tmp_path / 'reward.py', source)}:mine"
    tasks, read = from_rows(tmp_path, [row], setting), set()

    async def grade():
        async with running_pool(default_config([setting])) as pool:
            pool.images = LocalImages(lambda digest: read.add(digest) or tasks.image(digest))
            return await pool.grade_group(
                [Grade(key=key, response="", columns_json=tasks[0].columns_json) for key in "ab"]
            )

    assert [(score.reward, score.error) for score in uvloop.run(grade())] == [(reward, None)] * 2
    assert tasks[0].images and read == (set(tasks[0].images) if reward else set())


def test_a_row_that_a_workflow_has_added_to_still_gives_its_image():
    wanted, shown = WantedImages(default_config([]).reward), image()
    wanted._names = {"image"}
    row = json.dumps({"image": shown.marker, "turns": 2})  # all in ASCII, as `episode.grade` writes it
    fields = uvloop.run(wanted.fields(row, LocalImages(lambda _: shown)))
    assert opened_images(fields)["image"].size == (56, 56)

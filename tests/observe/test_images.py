"""Whatever shows an answer shows its images, or names their files."""

import base64
import io
import re

import PIL.Image
import pyarrow.parquet

from areal_bus import events, rollouts
from areal_bus.bus.summaries import summarise
from areal_bus.cli.rollouts import rollouts as rollouts_command
from areal_bus.data.prompts import Prompt
from areal_bus.observe.report import thumbnails
from areal_bus.observe.report.page import write_report
from areal_bus.records import Task
from areal_bus.store.kept_images import write_image
from tests.observe.written_runs import add_batch, written_run
from tests.support.pictures import group_seeing
from tests.support.vision import image

WIDE, TALL, GONE = image(1, (900, 300)), image(2, (50, 100)), image(3)


def run_with_images(path, model):
    folder = written_run(path, f"model={model}")
    add_batch(folder, 1, [group_seeing(WIDE, TALL), group_seeing(GONE)])
    for seen in (WIDE, TALL):
        write_image(folder, seen)
    return folder


def test_rollouts_name_each_image_once_and_give_its_file(tmp_path, tiny_model, capsys):
    folder = run_with_images(tmp_path / "run", tiny_model)
    row, _ = rollouts(folder.path, text=True)
    assert row["images"] == [str(folder.image(WIDE.digest)), str(folder.image(TALL.digest))]
    assert row["prompt"] == f"what is [image {WIDE.digest}]?"
    assert row["response"] == f"red see [image {TALL.digest}]red"
    assert row["turns"][2]["text"] == f"see [image {TALL.digest}]" and len(row["prompt_ids"]) > 64
    rollouts_command(str(folder.path), output=str(tmp_path / "rows.parquet"))
    assert pyarrow.parquet.read_table(tmp_path / "rows.parquet")["images"][0].as_py() == row["images"]
    rollouts_command(str(folder.path), show=True)
    shown = capsys.readouterr().out
    assert row["images"][1] in shown and row["prompt"] in shown and "7777" not in shown


def test_the_report_holds_small_copies_as_far_as_it_has_room(tmp_path, tiny_model, monkeypatch):
    folder = run_with_images(tmp_path / "run", tiny_model)

    def report():
        write_report([folder], tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text()
        return page, re.findall(r'src="data:image/jpeg;base64,([^"]+)"', page)

    page, copies = report()
    assert [PIL.Image.open(io.BytesIO(base64.b64decode(text))).size for text in copies] == [
        (224, 75),
        (50, 100),
    ]
    assert page.index("2. model") < page.index(copies[1]) < page.index("4. model")
    assert f"images/{GONE.digest} is missing" in page
    monkeypatch.setattr(thumbnails, "MOST_CHARACTERS", len(copies[0]) + 100)
    page, fewer = report()
    assert fewer == copies[:1] and f"images/{TALL.digest} is not shown, for lack of room" in page


def test_the_tap_shows_an_images_size_and_never_its_bytes():
    summary = summarise(0, events.ImageFile(key="k", data=WIDE.data), "controller", "generator")
    assert (summary.fields, summary.text) == ({"key": "k", "bytes": len(WIDE.data)}, None)
    task = Task(row=0, prompt_json=Prompt(f"{WIDE.marker}Why?").as_json(), columns_json="{}")
    work = events.Generate(lease="g", task=task, answers=1, evaluation=False)
    assert summarise(0, work, "controller", "generator").text == f"[image {WIDE.digest}]Why?"

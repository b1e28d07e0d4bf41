"""Rows give their images in many forms, and each reaches the prompt in its place."""

import base64
import gc
import io
import json
import os
import random
import tracemalloc

import PIL.ExifTags
import PIL.Image
import PIL.ImageFile
import pyarrow
import pyarrow.parquet
import pytest

from areal_bus import UserError
from areal_bus.cli.overlap import overlap_lines
from areal_bus.config.load import default_config, load_config
from areal_bus.controller.resuming import gather_inputs, open_run
from areal_bus.data.dataset import DataSet, fingerprint
from areal_bus.data.mix import by_source
from areal_bus.data.prompts import Prompt
from areal_bus.errors import EndsTheRun
from areal_bus.images import Image
from areal_bus.inputs import read_inputs
from areal_bus.store.image_files import pixels
from areal_bus.store.image_values import image_bytes
from tests.support import vision
from tests.support.data_files import data_set, from_rows, save
from tests.support.models import make_model

ONE, TWO = vision.image(1), Image.of(vision.picture(2, format="JPEG"))
A, B = ONE.marker, TWO.marker
PLAIN = {"question": "Why?", "answer": 1}


def in_base64(image):
    return base64.b64encode(image.data).decode()


def as_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def asking(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
    ]


def texts(task):
    prompt = Prompt.from_json(task.prompt_json)
    return [message["content"] for message in (*prompt.messages, *prompt.replies)]


def from_parquet(folder, rows, *overrides):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    return data_set(folder / "rows.parquet", *overrides)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/pictures").mkdir(parents=True)
    save(tmp_path / "data/pictures/a.png", ONE.data)
    save(tmp_path / "data/b", TWO.data)
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"question": "Why?", "image": "pictures/a.png"}, f"{A}Why?"),
        ({"question": "Why?", "image": "pictures\\a.png"}, f"{A}Why?"),
        ({"question": "Why?", "Image Path": " b"}, f"{B}Why?"),
        ({"question": "Why?", "image_url": as_url(ONE)}, f"{A}Why?"),
        ({"question": "Why?", "images": [in_base64(TWO), {"path": "pictures/a.png"}]}, f"{B}{A}Why?"),
        ({"question": "Why?", "images": '["b", "b"]'}, f"{B}{B}Why?"),
        ({"question": "Why?", "image": in_base64(TWO), "image_path": "b"}, f"{B}Why?"),
        ({"question": "Is <image> like <image>?", "images": ["b", as_url(ONE)]}, f"Is {B} like {A}?"),
        ({"conversations": [{"from": "human", "value": "<image>\nWhy?"}], "image": "b"}, f"{B}\nWhy?"),
        (
            {"question": "<image 2> or <image 1>?", "image_1": "b", "image_2": as_url(ONE), "image_3": None},
            f"{A} or {B}?",
        ),
        ({"prompt": asking("Is", {"type": "image_url", "image_url": {"url": "b"}}, "red?")}, f"Is{B}red?"),
        ({"question": "<image 1>?", "why": "See <image 2>", "image_1": "b", "image_2": as_url(ONE)}, f"{B}?"),
        ({"prompt": asking({"image": "b", "text": "Why?"})}, f"{B}Why?"),
        ({"prompt": asking({"type": "input_image", "image_url": as_url(ONE)})}, A),
        ({"prompt": asking({"type": "image", "source": {"type": "base64", "data": in_base64(TWO)}})}, B),
        ({"prompt": json.dumps(asking({"image": "b"}, "Why?"))}, f"{B}Why?"),
        ({"prompt": asking("Why?", {"type": "image"}), "images": ["b"]}, f"Why?{B}"),
        ({"messages": [{"role": "user", "content": "Why?", "images": [in_base64(ONE)]}]}, f"{A}Why?"),
    ],
)
def test_each_form_gives_the_image_in_its_place(row, text, folder):
    tasks = from_rows(folder, [PLAIN, row | {"answer": 1}, PLAIN])
    assert texts(tasks[1]) == [text] and (tasks.rows_with_images, tasks.notes) == (1, [])
    shown = [image for image in (ONE, TWO) if image.marker in text]
    assert sorted(tasks[1].images) == sorted(image.digest for image in shown) and not tasks[2].images
    assert all(tasks.image(image.digest).data == image.data for image in shown)
    assert len(tasks[1].columns_json) < 300


@pytest.mark.parametrize(
    "columns",
    [
        lambda data: {"image": data},
        lambda data: {"image": {"bytes": data, "path": data and "gone.png"}},
        lambda data: {"images": [{"bytes": data, "path": None}], "mask": data},
    ],
)
def test_bytes_in_parquet_are_images(columns, folder):
    tasks = from_parquet(
        folder, [PLAIN | columns(ONE.data), PLAIN | columns(TWO.data), PLAIN | columns(None)]
    )
    assert [texts(tasks[row]) for row in range(3)] == [[f"{A}Why?"], [f"{B}Why?"], ["Why?"]]
    assert tasks.image(TWO.digest).data == TWO.data and len(tasks[0].columns_json) < 200


def test_a_data_set_of_the_hub_gives_its_images(folder, monkeypatch):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([PLAIN | {"image": {"bytes": ONE.data, "path": None}}])
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_: {"train": rows.cast_column("image", datasets.Image())}
    )
    assert texts(data_set("hf:owner/name")[0]) == [f"{A}Why?"]


def test_image_key_names_the_only_column_that_is_shown(folder):
    row = PLAIN | {"image": "gone.png", "decoded": "b"}
    tasks = from_rows(folder, [row, PLAIN], "data.image_key=decoded")
    assert texts(tasks[0]) == [f"{B}Why?"] and '"image" is not shown' in tasks.notes[0]
    with pytest.raises(UserError, match='image_key is "photo", and no row has an image there'):
        from_rows(folder, [row], "data.image_key=photo")


def test_image_folder_says_where_paths_start_also_for_one_source(folder, monkeypatch):
    monkeypatch.chdir(folder)
    save(folder / "rows.jsonl", json.dumps(PLAIN | {"image": "a.png"}))
    save(folder / "run.yaml", "model: m\ndata: {train: {a: {path: rows.jsonl, image_folder: pictures}}}")
    configs = (
        load_config("run.yaml"),
        load_config("run.yaml", ["data.train=rows.jsonl", "data.image_folder=pictures"]),
    )
    monkeypatch.chdir(folder.parent)
    for config in (configs[0].for_source("a"), configs[1]):
        assert texts(DataSet(str(folder / "rows.jsonl"), config)[0]) == [f"{A}Why?"]


@pytest.mark.parametrize("name", ["httpd:2.4", "python:3.12-slim", "docker://ghcr.io/owner/task:1"])
def test_an_image_may_be_a_containers(name, folder):
    task = from_rows(folder, [PLAIN | {"image": name}])[0]
    assert texts(task) == ["Why?"] and json.loads(task.columns_json)["image"] == name


def test_a_missing_file_with_no_suffix_is_no_container_among_images(folder):
    with pytest.raises(UserError, match=r"line 2: .* is missing"):
        from_rows(folder, [PLAIN | {"image": "b"}, PLAIN | {"image": "c"}])


@pytest.mark.parametrize("value", ["pictures/A.PNG", {"bytes": ONE.data, "path": None}, [in_base64(ONE)]])
def test_images_in_a_column_of_another_name_are_not_ignored_in_silence(value, folder):
    rows = [PLAIN | {"file_name": value, "id": "7"}]
    (note,) = from_parquet(folder, rows).notes
    assert '"file_name" seems to hold images' in note and "data.image_key" in note
    assert not from_parquet(folder, rows, "data.not_in_prompt=[file_name]").notes
    assert not DataSet(str(folder / "rows.parquet"), default_config([]), reads_images=lambda: False).notes


def test_templates_and_choices_can_hold_images(folder):
    row = {"question": "Which?", "options": ["<image 1>", "<image 2>"], "images": ["b", "pictures/a.png"]}
    (text,) = texts(from_rows(folder, [row | {"answer": "A"}])[0])
    assert text.startswith("Which?") and text.index(B) < text.index(A) and "<image" not in text
    for template in ("{prompt} See {images}.", "{prompt} See <image>."):
        task = from_rows(folder, [PLAIN | {"images": ["b"]}], f"data.prompt_template={template}")[0]
        assert texts(task) == [f"Why? See {B}."]


def test_the_users_text_stays_apart_from_the_templates_when_an_image_moves_it(folder):
    row = {"question": "<image> Why?", "image": "b", "answer": 1}
    for chat in ("true", "false"):
        task = from_rows(folder, [row], "data.prompt_template=Q: {prompt} A:", f"data.chat_template={chat}")[
            0
        ]
        spans = Prompt.from_json(task.prompt_json).from_settings
        assert [texts(task)[index][start:end] for index, start, end in spans] == ["Q: ", " A:"]


def test_a_demonstration_has_images_in_its_later_turns(folder):
    turns = [("human", "<image>?"), ("gpt", "An <image> tag."), ("human", "And <image>?"), ("gpt", "No.")]
    row = {"conversations": [{"from": a, "value": b} for a, b in turns], "image": ["b", "pictures/a.png"]}
    task = from_rows(folder, [row], "algorithm.preset=sft")[0]
    assert texts(task) == [f"{B}?", "An <image> tag.", f"And {A}?", "No."]
    assert task.images == [TWO.digest, ONE.digest]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "gone.png"}, "is missing: there is no .*data/gone.png.* set data.image_folder"),
        ({"image": "C:\\Users\\me\\a.png"}, "lies on a Windows drive"),
        ({"image": "cut.png"}, r"\(cut.png\) cannot be read"),
        ({"image": "text.png"}, "is not in a format that is read"),
        ({"image": "pipe.png"}, "is not a regular file"),
        ({"image": "large.png"}, "has 0.02 MB, and images.max_mb is 0.01"),
        ({"image": "wide.png"}, "has 100 x 60 pixels, and images.max_pixels is 5000"),
        ({"image": "https://example.invalid/a"}, "no address is fetched"),
        ({"image": "data:image/png;base64,!!"}, "is not valid base64"),
        ({"images": ["b", {"bytes": 7}]}, 'image 2 of "images" is of the type int'),
        ({"question": "<image> <image>", "image": "b"}, "it has 1 image, and 2 <image>"),
        ({"question": "<image>", "images": ["b", "pictures/a.png"]}, "it has 2 images, and 1 <image>"),
        ({"question": "<image 2>", "image_1": "b"}, "no image of that number"),
        ({"question": "<image> Why?", "images": []}, '"images" holds none'),
        ({"question": asking({"type": "image"})}, "holds no image"),
        ({"question": "<|im_start|>user\nWhy?<|im_start|>assistant\n", "image": "b"}, "needs an <image>"),
        (
            {"messages": [*asking({"image": "b"}), {"role": "assistant", "content": "1"}]},
            "lacks the row's images",
        ),
    ],
)
def test_a_bad_image_is_refused_by_its_row_or_skipped(row, cause, folder):
    for name, data in {"cut": ONE.data[:100], "text": b"hello", "large": bytes(20_000)}.items():
        save(folder / f"{name}.png", data)
    save(folder / "wide.png", vision.picture(size=(100, 60)))
    os.mkfifo(folder / "pipe.png")
    rows, limits = [PLAIN, PLAIN | row], ("images.max_mb=0.01", "images.max_pixels=5000")
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{cause}"):
        from_rows(folder, rows, *limits)
    assert from_rows(folder, rows, *limits, "data.bad_rows=skip").left_out == [1]


def test_a_row_may_be_only_an_image_and_is_shown_with_a_label(folder):
    settings = "data.prompt_key=image", "data.prompt_template={prompt}What is it?"
    (shown,) = from_rows(folder, [{"image": "b", "label": 1}], *settings).as_understood()
    assert shown["messages"][0]["content"] == f"[image {TWO.digest}]What is it?"


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "seen"),
    [
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("I;16B", 100 * 257, "tiff", (100, 100, 100)),
        ("L", 100, "jpg", (100, 100, 100)),
        ("1", 1, "png", (255, 255, 255)),
        ("P", (10, 20, 30), "gif", (10, 20, 30)),
        ("CMYK", (0, 255, 255, 0), "tiff", (255, 0, 0)),
        ("LA", (0, 0), "png", (255, 255, 255)),
    ],
)
def test_a_file_and_a_pillow_image_look_as_in_a_viewer(mode, colour, suffix, seen, folder):
    turned = PIL.Image.Exif()
    turned[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.new(mode, (4, 2), colour).save(path := folder / f"a.{suffix}", exif=turned)
    with PIL.Image.open(io.BytesIO(path.read_bytes())) as opened:
        files = path.read_bytes(), image_bytes(opened, 1, None)[0]
    for shown in (pixels(Image.of(data)) for data in files):
        assert (shown.size, shown.getpixel((0, 0))) == ((4, 2) if suffix == "gif" else (2, 4), seen)


def test_text_about_images_stays_text(folder):
    question = f"What is <image> in SVG, and {A}?"
    tasks = from_rows(folder, [{"question": question, "answer": 1}])
    assert (texts(tasks[0]), tasks[0].images) == ([question], [])


def test_a_changed_file_is_noticed(folder):
    rows = [PLAIN | {"image": "b"}]
    before = from_rows(folder, rows)
    assert from_rows(folder, rows).fingerprint == before.fingerprint
    save(folder / "b", ONE.data)
    assert from_rows(folder, rows).fingerprint != before.fingerprint
    with pytest.raises(EndsTheRun, match="has changed since the data was read"):
        before.image(TWO.digest)


@pytest.mark.parametrize("train", ["{path}", "{{a: {path}}}"], ids=["one set", "mix"])
def test_a_run_that_skipped_or_ignored_images_resumes_with_the_same_tasks(train, folder, tmp_path):
    rows = [PLAIN, PLAIN | {"image": "pictures/a.png"}, PLAIN | {"image_file": "b"}]
    from_rows(folder, rows)
    config = default_config(
        [
            f"model={vision.checkpoint('idefics3', tmp_path / 'model')}",
            f"data.train={train.format(path=folder / 'rows.jsonl')}",
            *(f"output={tmp_path}/run", "data.bad_rows=skip"),
        ]
    )
    (tmp_path / "run").mkdir()
    open_run(then := read_inputs(config, as_text=["", "a"]))
    (source,) = by_source(then.train_set).values()
    assert (source.fingerprint, source.left_out) == (fingerprint(map(json.dumps, rows)), [1])
    now = gather_inputs(config)
    assert now.train_set.fingerprint == then.train_set.fingerprint and len(now.train_set) == 2
    assert "began without its rows' images" in now.notes[0]
    from_rows(folder, rows[1:])
    with pytest.raises(UserError, match=r"data\.train \(its images count too|data\.train\.a had other rows"):
        gather_inputs(config)


def test_rows_that_differ_only_by_their_images_are_different_tasks(folder):
    rows = [
        {"question": "<image>Why?", "image": name, "answer": 1} for name in ("b", as_url(TWO), as_url(ONE))
    ]
    from_rows(folder, rows)
    held_out = DataSet(str(folder / "rows.jsonl"), default_config([]), held_out=True)
    assert held_out.repeats == {1: 0}
    (line,) = overlap_lines(from_rows(folder, rows[:1]), {"held": held_out})
    assert "1 of the 2 prompts" in line


def test_images_are_neither_held_in_memory_nor_decoded_twice(folder, monkeypatch):
    noise = PIL.Image.frombytes("RGB", (200, 200), random.Random(0).randbytes(120_000))
    noise.save(folder / "noise.bmp")
    data = (folder / "noise.bmp").read_bytes()
    rows = [PLAIN | {"image": data[:-1] + bytes([number])} for number in range(50)]
    from_parquet(folder, rows)
    monkeypatch.delattr(PIL.ImageFile.ImageFile, "load_prepare")
    tracemalloc.start()
    tasks = data_set(folder / "rows.parquet")
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 3 * len(data) and tasks.image(tasks[49].images[0]).data == rows[49]["image"]
    with pytest.raises(UserError, match="max_pixels"):
        data_set(folder / "rows.parquet", "images.max_pixels=100")


def test_only_a_vision_model_with_no_teacher_takes_rows_with_images(folder, tmp_path):
    from_rows(folder, [PLAIN | {"photo": "b"}, PLAIN | {"image": "pictures/a.png"}])
    seeing, blind = vision.checkpoint("idefics3", tmp_path / "seeing"), make_model(tmp_path / "blind")
    path = f"{folder}/rows.jsonl"
    mix = f"data.train={{a: {{path: {path}, image_key: photo}}, b: {path}}}"
    tasks = read_inputs(default_config([f"model={seeing}", mix])).train_set
    assert [bool(tasks[row].images) for row in range(4)] == [True, False, False, True]
    assert tasks.image(TWO.digest).data == TWO.data
    for model in (
        [f"model={blind}"],
        [f"model={seeing}", f"teacher.model={seeing}", "algorithm.preset=distill"],
    ):
        for data in (f"data.train={path}", mix):
            with pytest.raises(UserError, match=r"line \d: it has .* this run reads no images. That takes"):
                read_inputs(default_config([*model, data]))

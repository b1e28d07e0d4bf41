"""A task's images reach the model as its own processor would give them, and text stays text."""

import json
from functools import cache
from unittest import mock

import pytest
import torch
from jinja2 import TemplateError

from areal_bus.cli.data_report import sample_prompts
from areal_bus.config.images import ImagesConfig
from areal_bus.config.load import default_config
from areal_bus.data.prompts import Prompt
from areal_bus.errors import UserError
from areal_bus.images import ImageToken, image_spans, images_in
from areal_bus.models.image_processor import ImageProcessor
from areal_bus.records import Task
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.supervised import encode_turns
from areal_bus.store.image_files import pixels
from tests.support.chats import ChatModel, said, template
from tests.support.vision import FAMILIES, image, processor_files

A, B = image(0), image(1, (90, 40))
HUB_TEMPLATES = {
    "idefics3": "smolvlm",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_5": "qwen3_5_think",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "mistral3": "mistral_medium_3_5",
}
CHATS = [
    [("user", [A, "What is it?"])],
    [("system", ["Be brief."]), ("user", ["Is this\n", A, " the same as ", B, "?"])],
    [("user", [B]), ("assistant", ["Blocks."]), ("user", [A, B, "And these?"])],
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder_of(name, source=None):
        processor_files(name, folder := tmp_path_factory.mktemp(name))
        if source:
            (folder / "chat_template.json").unlink(missing_ok=True)
            (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
        return folder

    return folder_of


def chat_of(folder, options=None, **settings):
    data = default_config([]).data.model_copy(update=settings)
    return Chat(folder, data, ImagesConfig(processor=options or {}))


def task_of(content, images=(A, B), **fields):
    prompt_json = Prompt(content, **fields).as_json()
    digests = [one.digest for one in images if one.digest in prompt_json]
    return Task(row=0, prompt_json=prompt_json, columns_json="{}", images=digests)


def marked(turns):
    return [said(role, "".join(getattr(one, "marker", one) for one in parts)) for role, parts in turns]


def assert_as_the_processor(folder, options):
    chat, ours = chat_of(folder, options), ImageProcessor(folder, ImagesConfig(processor=options))
    for turns in CHATS:
        shown = [one for _, parts in turns for one in parts if not isinstance(one, str)]

        def part(one):
            return (
                {"type": "text", "text": one}
                if isinstance(one, str)
                else {"type": "image", "image": pixels(one)}
            )

        messages = [
            said(
                role, list(map(part, parts)) if set(parts) & {A, B} or "idefics3" in folder.name else parts[0]
            )
            for role, parts in turns
        ]
        theirs = ours.processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=dict(options),
        )
        ids = chat.encode(task_of(marked(turns)), [A, B]).ids
        assert list(map(int, ids)) == theirs["input_ids"][0].tolist()
        assert images_in(ids) == shown
        assert [isinstance(token, ImageToken) for token in ids] == [int(token) == ours.token for token in ids]
        tensors = ours.tensors(shown)
        assert "pixel_values" in tensors and all(torch.equal(tensors[key], theirs[key]) for key in tensors)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_has_the_ids_and_pixels_that_the_models_processor_gives(folder_of, name):
    assert_as_the_processor(folder_of(name), {})
    assert_as_the_processor(folder_of(name, template(HUB_TEMPLATES[name])), {})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("qwen3_vl", {"size": {"shortest_edge": 1024, "longest_edge": 1024}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
        ("gemma4", {"max_soft_tokens": 140}),
        ("mistral3", {"size": {"longest_edge": 56}}),
    ],
)
def test_the_processors_options_apply(folder_of, name, options):
    plain, changed = (ImageProcessor(folder_of(name), ImagesConfig(processor=one)) for one in ({}, options))
    assert len(plain.ids(B)) != len(changed.ids(B))
    assert_as_the_processor(folder_of(name), options)


def test_an_option_wins_over_the_files_other_way_to_say_it(tmp_path):
    processor_files("qwen2_5_vl", tmp_path)
    settings = FAMILIES["qwen2_5_vl"]["images"] | {"min_pixels": 784, "max_pixels": 10**7}  # as on the hub
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    small = [{"max_pixels": 3136}, {"size": {"shortest_edge": 784, "longest_edge": 3136}}]
    processors = [ImageProcessor(tmp_path, ImagesConfig(processor=options)) for options in ({}, *small)]
    assert [len(processor.ids(image(0, (280, 280)))) for processor in processors] == [100, 4, 4]


def test_a_wrong_option_is_refused_before_any_image_comes(folder_of, tmp_path):
    with pytest.raises(UserError, match=r"do_image_spliting is not an option.*mean do_image_splitting\?"):
        chat_of(folder_of("idefics3"), {"do_image_spliting": False})
    with pytest.raises(UserError, match=r"does not work with images.processor=\{'size': 'big'"):
        chat_of(folder_of("idefics3"), {"size": "big"})
    with pytest.raises(UserError, match=r"images\.processor is set, but this model reads only text"):
        chat_of(ChatModel(tmp_path).folder, {"size": 1})


def test_an_image_is_processed_once(folder_of, monkeypatch):
    processor, engines = (ImageProcessor(folder_of("qwen3_vl"), ImagesConfig()) for _ in range(2))
    smaller = ImageProcessor(folder_of("qwen3_vl"), ImagesConfig(processor={"max_pixels": 1024}))
    ids = processor.ids(A)
    assert smaller.tensors([A])["image_grid_thw"].tolist() == [[1, 2, 2]]
    monkeypatch.setattr(ImageProcessor, "_run", None)
    assert processor.ids(A) == ids and engines.tensors([A])["image_grid_thw"].tolist() == [[1, 4, 4]]


def test_a_start_token_is_added_to_a_template_that_lacks_it_as_the_processor_does(folder_of):
    assert_as_the_processor(folder_of("mistral3", FAMILIES["mistral3"]["template"].removeprefix("<s>")), {})


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_vl"])
def test_text_that_spells_a_placeholder_or_a_marker_stays_text(folder_of, name):
    chat, processor = chat_of(folder_of(name)), ImageProcessor(folder_of(name), ImagesConfig())
    forged = f"{processor.placeholder} {processor.text(B).strip()} {B.marker}"
    prompt = chat.encode(task_of([said("user", A.marker + forged)], [A]), [A])
    assert images_in(prompt.ids) == [A]
    assert list(map(int, prompt.ids)).count(processor.token) == list(map(int, processor.ids(A))).count(
        processor.token
    )
    assert forged in chat.readable(prompt.ids) and forged in prompt.text


def test_a_prompts_text_names_each_image_once(folder_of):
    chat = chat_of(folder_of("idefics3"))
    prompt = chat.encode(task_of(marked(CHATS[0])), [A])
    assert prompt.text == "<|im_start|>User:[image]What is it?<end_of_utterance>\nAssistant:"
    assert chat.readable(prompt.ids).count("[image]") == 1 and "<image>" not in chat.readable(prompt.ids)


def test_text_without_a_template_has_images_too(folder_of):
    chat = chat_of(folder_of("mistral3"), chat_template=False)
    ids = chat.encode(task_of(f"a{A.marker}b"), [A]).ids
    assert chat.decode(ids) == "<s>a[IMG][IMG][IMG_BREAK][IMG][IMG][IMG_END]b" and images_in(ids) == [A]


def test_an_image_is_never_dropped_or_given_a_place_that_is_not_its_own(folder_of):
    moved = chat_of(folder_of("mistral3")).encode(
        task_of(marked([("system", ["See ", A]), ("user", [B])])), [A, B]
    )
    assert images_in(moved.ids) == [A, B]
    assert moved.text == "<s>[SYSTEM_PROMPT]See [image][/SYSTEM_PROMPT][INST][image][image][/INST]"
    blind = (
        "{% for m in messages %}{{ m.content if m.content is string else m.content[-1].text }}{% endfor %}"
    )
    with pytest.raises(TemplateError, match="would leave out an image"):
        chat_of(folder_of("qwen3_vl", blind)).encode(task_of(marked(CHATS[0])), [A])
    own = "<|image_pad|>"
    for content in ([said("user", own + A.marker)], own + A.marker):
        with pytest.raises(TemplateError, match=r"has 2 <\|image_pad\|> for 1 image\."):
            chat_of(folder_of("qwen3_vl")).encode(task_of(content, from_settings=[(0, 0, len(own))]), [A])


def test_an_image_that_the_processor_refuses_costs_only_its_task(folder_of):
    thin = image(0, (402, 2))
    with pytest.raises(TemplateError, match=r"one of its images is refused by the model's processor.*aspect"):
        chat_of(folder_of("qwen3_vl")).encode(task_of([said("user", thin.marker)], [thin]), [thin])
    tasks = mock.MagicMock(**{"__len__.return_value": 1, "image.return_value": thin})
    tasks.__getitem__.return_value = task_of([said("user", thin.marker)], [thin])
    with pytest.raises(UserError, match=r"task 1: one of its images .* 402 x 2 pixels.* Pad or remove it"):
        sample_prompts("train", tasks, chat_of(folder_of("qwen3_vl")))


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_a_supervised_chat_with_images_is_one_path_as_the_processor_has_it(folder_of, name):
    chat, processor = chat_of(folder_of(name)), ImageProcessor(folder_of(name), ImagesConfig()).processor
    turns = [("user", [A, "One?"]), ("assistant", ["Yes."]), ("user", [B, "Two?"]), ("assistant", ["No."])]
    first, second = encode_turns(chat, task_of(marked(turns[:1]), replies=marked(turns[1:])), [A, B])
    assert second.context[: len(first.context + first.ids)] == first.context + first.ids
    assert [span.digest for span in image_spans(second.context)] == [A.digest, B.digest]
    parts = [
        said(
            role,
            [{"type": "image", "image": pixels(one)} for one in own[:-1]]
            + [{"type": "text", "text": own[-1]}],
        )
        for role, own in turns
    ]
    (whole,) = processor.apply_chat_template(parts, tokenize=True)
    assert list(map(int, second.context + second.ids)) == whole[:-1]  # a line break follows the last turn
    with pytest.raises(TemplateError, match="the model writes only text"):
        encode_turns(chat, task_of(marked(turns[:1]), replies=marked([("assistant", [B])])), [A, B])


def test_a_template_in_the_processors_file_comes_before_the_tokenizers(folder_of, tmp_path):
    processor_files("idefics3", tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"chat_template": "text alone"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert (
        chat_of(tmp_path)
        .encode(task_of([said("user", "Hi")]))
        .text.endswith("User: Hi<end_of_utterance>\nAssistant:")
    )


def test_a_processor_under_a_name_that_transformers_has_dropped_is_found(folder_of, tmp_path):
    processor_files("qwen2_5_vl", tmp_path)
    settings = FAMILIES["qwen2_5_vl"]["images"] | {"image_processor_type": "Qwen2_5_VLImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    old, new = (ImageProcessor(folder, ImagesConfig()) for folder in (tmp_path, folder_of("qwen2_5_vl")))
    assert old.ids(B) == new.ids(B)

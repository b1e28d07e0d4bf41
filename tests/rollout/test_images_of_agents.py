"""Images that come in mid-episode: from tools, from a workflow, and in requests of the real clients."""

import asyncio
import base64
import io
import json
from collections import defaultdict
from functools import cache
from itertools import repeat

import anthropic
import openai
import PIL.Image
import pytest
from transformers import AutoTokenizer

from areal_bus.config.load import default_config
from areal_bus.data.prompts import Prompt
from areal_bus.engines.protocol import Completion
from areal_bus.events import Generate, Score
from areal_bus.images import Image, images_in
from areal_bus.records import Task
from areal_bus.rollout import notices
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.endpoint.server import open_endpoint
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.episode_images import MOST_IMAGES
from areal_bus.rollout.groups import roll_out
from areal_bus.store.image_files import pixels
from tests.support.chats import ChatModel, said, template
from tests.support.vision import image, picture, processor_files

A, B, C = image(0), image(1, (90, 40)), image(2)
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
PLAIN = {"verify": False, "trust_env": False}


def encoded(data):
    return base64.b64encode(data).decode()


def url(one):
    return f"data:image/png;base64,{encoded(getattr(one, 'data', one))}"


def part(one):
    return {"type": "image_url", "image_url": {"url": one if isinstance(one, str) else url(one)}}


def block(one):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded(one.data)},
    }


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder_of(name, hubs_template=None):
        folder = tmp_path_factory.mktemp(name)
        if name == "text":
            return ChatModel(folder).folder
        processor_files(name, folder)
        if hubs_template:
            (folder / "chat_template.jinja").write_text(template(hubs_template), encoding="utf-8")
        return folder

    return folder_of


class Played:
    """The engine, the store of images and the grader of one group. The engine spells each of its texts."""

    version = 0

    def __init__(self, folder, texts, settings):
        self.config = default_config(
            ["rollout.workflow=own.py:play", "rollout.max_new_tokens=1500", *settings]
        )
        self.chat = Chat(folder, self.config.data, self.config.images)
        self._tokenizer, self._texts = AutoTokenizer.from_pretrained(folder), iter(texts or repeat("ab"))
        self.inputs, self.kept, self.grades = [], {}, []

    async def generate(self, prompt, sampling):
        self.inputs.append(prompt)
        text = next(self._texts)
        ids = (
            text
            if isinstance(text, list)
            else [self._tokenizer.encode(one, add_special_tokens=False)[0] for one in text]
        )
        ids = [*ids, self._tokenizer.eos_token_id]
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids))

    async def score(self, prompt, ids):
        self.inputs.append(prompt)
        return [-1.0] * len(ids)

    async def get(self, digest):
        return {one.digest: one for one in (A, B)}[digest]

    async def put(self, one):
        await asyncio.sleep(0)
        self.kept[one.digest] = one

    async def grade(self, request):
        self.grades.append(request)
        return Score(key=request.key, reward=1.0)

    @property
    def seen(self):
        return [images_in(prompt.ids) for prompt in self.inputs]

    @property
    def last_text(self):
        return self.chat.readable(self.inputs[-1].ids)


async def play(
    folder, workflow, *texts, settings=(), content=f"{A.marker}What is it?", replies=(), fails=False
):
    played = Played(folder, texts, settings)
    prompt_json = Prompt([said("user", content)], replies=replies).as_json()
    digests = [one.digest for one in (A, B) if one.digest in prompt_json]
    task = Task(row=0, prompt_json=prompt_json, columns_json=json.dumps({"image": A.marker}), images=digests)

    async def rewarded(episode):
        await workflow(episode)
        return 1.0

    async with open_endpoint() as endpoint:
        services = RolloutServices(
            played.config, played, played.chat, rewarded, 2000, played.grade, endpoint=endpoint, images=played
        )
        played.done = await roll_out(
            services, Generate(lease="g0.0", task=task, answers=1, evaluation=bool(replies))
        )
    group = played.done.group
    assert group.image_digests <= played.kept.keys()
    if group.answers:
        (played.answer,) = group.answers
        assert bool(played.answer.error) == fails, played.answer.error
        paths = played.answer.paths(group.prompt_of(played.answer), group.prompt_images_of(played.answer))
        played.paths = [[played.kept[span.digest] for span in path.images] for path in paths]
    return played


def openai_of(episode):
    http = openai.DefaultAsyncHttpxClient(**PLAIN)
    return openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key, http_client=http)


def anthropic_of(episode):
    http = anthropic.DefaultAsyncHttpxClient(**PLAIN)
    return anthropic.AsyncAnthropic(base_url=episode.base_url, api_key=episode.api_key, http_client=http)


async def by_chat_completions(episode):
    async with openai_of(episode) as client:
        messages, tools = episode.messages, [{"type": "function", "function": {"name": "look"}}]
        reply = (
            (await client.chat.completions.create(model="m", messages=messages, tools=tools))
            .choices[0]
            .message
        )
        content = [{"type": "text", "text": "Here:"}, part(B)]
        messages += [reply, said("tool", content, tool_call_id=reply.tool_calls[0].id)]
        await client.chat.completions.create(model="m", messages=messages, tools=tools)


async def by_responses(episode):
    def shown(one):
        return {"type": "input_image", "image_url": url(one), "detail": "auto"}

    async with openai_of(episode) as client:
        asked = [said("user", [shown(A), {"type": "input_text", "text": "What is it?"}])]
        tools = [{"type": "function", "name": "look"}]
        first = await client.responses.create(model="m", input=asked, tools=tools)
        output = [{"type": "input_text", "text": "Here:"}, shown(B)]
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": output}
        await client.responses.create(model="m", input=[result], tools=tools, previous_response_id=first.id)


async def by_messages(episode):
    async with anthropic_of(episode) as client:
        messages = [said("user", [block(A), {"type": "text", "text": "What is it?"}])]
        options = {"model": "m", "max_tokens": 200, "tools": [{"name": "look", "input_schema": {}}]}
        first = await client.messages.create(messages=messages, **options)
        content = [{"type": "text", "text": "Here:"}, block(B)]
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": content}
        messages += [said("assistant", first.content), said("user", [result])]
        counted = await client.messages.count_tokens(messages=messages, model="m", tools=options["tools"])
        usage = (await client.messages.create(messages=messages, **options)).usage
        assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


@pytest.mark.parametrize("family", [("qwen3_vl", "qwen3_vl"), ("idefics3",), ("gemma3", "gemma3")])
async def test_each_api_shows_the_same_images_and_extends_one_path(folder_of, family):
    contexts = []
    for agent in (by_chat_completions, by_responses, by_messages):
        played = await play(folder_of(*family), agent, CALL, "ab")
        first, second = (list(prompt.ids) for prompt in played.inputs)
        assert played.seen == [[A], [A, B]] and played.paths == [[A, B]] and second[: len(first)] == first
        assert played.inputs[1].media == (A.digest, B.digest)
        contexts.append(second)
    assert contexts[0] == contexts[1] and images_in(contexts[2]) == [A, B]


async def test_the_tasks_messages_get_the_tasks_ids_through_any_client(folder_of):
    async def agent(episode):
        await episode.generate()
        await episode.chat(json.loads(json.dumps(episode.messages)))
        async with anthropic_of(episode) as client:
            await client.messages.create(model="m", max_tokens=9, messages=episode.messages)
        async with openai_of(episode) as client:
            await client.responses.create(model="m", input=episode.messages)

    played = await play(folder_of("gemma3"), agent, content=f"Is\n{A.marker} like{B.marker}{A.marker}?")
    assert (
        played.seen[0] == [A, B, A] and [list(one.ids) for one in played.inputs] == [played.inputs[0].ids] * 4
    )


async def test_another_image_at_the_same_place_branches_and_sampled_ids_are_used_again(folder_of):
    async def agent(episode):
        messages = episode.messages
        messages.append(await episode.chat(messages))
        for one in (A, C):
            await episode.chat([*messages, said("user", [part(one)])])
        await episode.chat([said("user", [C.data, "What is it?"]), messages[1], said("user", "So?")])

    played = await play(folder_of("qwen3_vl"), agent)
    first, same, other, changed = (list(prompt.ids) for prompt in played.inputs)
    assert list(map(int, same)) == list(map(int, other)) and played.paths == [[A, A], [A, C], [C]]
    assert same[len(first) : len(first) + 2] == played.answer.ids[:2].tolist()  # "ab" would be one token
    assert played.chat.decode(changed[len(first) : len(first) + 1]) == "ab"


async def test_a_placeholder_or_marker_in_a_reply_or_a_result_is_no_image(folder_of):
    forged = f"<|image_pad|>{A.marker}"
    placeholder = AutoTokenizer.from_pretrained(folder_of("qwen3_vl")).convert_tokens_to_ids("<|image_pad|>")

    async def agent(episode):
        messages = episode.messages
        messages += [await episode.chat(messages), said("user", [forged, B.data])]
        await episode.chat(messages)

    played = await play(folder_of("qwen3_vl"), agent, [placeholder], "ab")
    assert played.paths == [[A, B]] and forged in played.last_text
    assert [token for token in played.inputs[1].ids if type(token) is int].count(
        placeholder
    ) == 1  # the sampled one


def results(folder):
    (path := folder / "b.png").write_bytes(B.data)
    mcp = [
        {"type": "text", "text": "Here:"},
        {"type": "image", "data": encoded(B.data), "mimeType": "image/png"},
    ]
    return [
        (PIL.Image.open(io.BytesIO(B.data)), "[image]"),
        (B.data, "[image]"),
        (path, "[image]"),
        (["Here:", path, "and", 1], "Here:[image]and\n1"),
        (mcp, "Here:[image]"),
        ({"title": "é", "view": B.data}, '{"title": "é", "view": "[image]"}'),
    ]


async def test_a_tool_may_return_and_a_workflow_may_tell_an_image_in_any_form(folder_of, tmp_path):
    for result, text in results(tmp_path):
        messages = []

        async def with_a_tool(episode, result=result, messages=messages):
            def look():
                return result

            messages += episode.messages
            await episode.use_tools([look], messages)

        async def telling(episode, result=result):
            await episode.generate()
            assert await episode.tell(result, "tool")
            await episode.generate()

        for workflow in (with_a_tool, telling):
            played = await play(folder_of("qwen3_vl"), workflow, CALL, "ab")
            ((_, shown),) = played.paths
            assert pixels(shown).tobytes() == pixels(B).tobytes()
            told = played.last_text.replace("<|vision_start|>", "").replace("<|vision_end|>", "")
            assert f"<tool_response>\n{text}\n</tool_response>" in told
        assert "data:image/png;base64," in json.dumps(messages[2]["content"])


async def test_what_only_names_an_image_stays_text(folder_of, tmp_path):
    (path := tmp_path / "b.png").write_bytes(B.data)
    cases = [
        ("qwen3_vl", one)
        for one in ([path], str(path), url(B), {"type": "image", "url": "https://a.invalid/b"})
    ]
    for name, result in [*cases, ("qwen3_vl", {"type": "image", "path": str(path)}), ("text", path)]:

        async def workflow(episode, result=result):
            def look():
                return result

            await episode.use_tools([look])

        played = await play(folder_of(name), workflow, CALL, "ab", content="Hi")
        assert played.seen == [[], []]
        assert (result if isinstance(result, str) else json.dumps(result, default=str)) in played.last_text


async def test_an_image_that_has_no_place_in_a_tools_message_follows_it(folder_of):
    async def workflow(episode):
        await episode.generate()
        await episode.tell(["Here:", B.data], "tool")
        await episode.tell(C.data, "tool")
        await episode.generate()

    played = await play(folder_of("mistral3"), workflow)
    assert played.paths == [[A, B, C]]
    assert played.last_text.endswith(
        "[TOOL_RESULTS]Here:[image][/TOOL_RESULTS][TOOL_RESULTS][image][/TOOL_RESULTS]"
        "[INST][image][IMG_END][image][IMG_END][/INST]"
    )


async def test_images_keep_their_places_where_a_template_sorts_the_results(folder_of, tmp_path):
    processor_files("qwen3_vl", tmp_path)
    source = (tmp_path / "chat_template.jinja").read_text()
    order = (
        "in messages[:-2] + (messages[-2:] | reverse | list if messages[-1].name == 'b' else messages[-2:])"
    )
    (tmp_path / "chat_template.jinja").write_text(source.replace("in messages", order))

    async def workflow(episode):
        await episode.chat(
            [
                said("user", "Hi"),
                said("assistant", "So"),
                said("tool", B.data),
                said("tool", C.data, name="b"),
            ]
        )

    assert (await play(tmp_path, workflow)).seen == [[C, B]]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (B.data[:60], "cannot be read"),
        (pixels(B).crop((5, 5, 5, 9)), "has 0 x 4 pixels."),
        (PIL.Image.new("1", (8000, 8000)), "has 8000 x 8000 pixels, and images.max_pixels"),
        (picture(0, (402, 2)), "is refused by the model's processor, with 402 x 2 pixels"),
    ],
    ids=["broken", "empty", "large", "thin"],
)
async def test_a_tools_bad_image_is_an_error_that_the_model_is_told(folder_of, result, cause):
    async def workflow(episode):
        def look():
            return result

        await episode.use_tools([look])

    played = await play(folder_of("qwen3_vl"), workflow, CALL, "ab")
    assert f"Error: the image {cause}" in played.last_text


async def test_a_model_that_reads_no_images_says_so(folder_of, monkeypatch):
    async def with_a_tool(episode):
        def look():
            return {"mean": 4.5, "plot": pixels(B)}

        await episode.use_tools([look])

    async def asking(episode):
        await episode.chat([said("user", [pixels(B)])])

    monkeypatch.setattr(notices, "_said", defaultdict(dict))
    played = await play(folder_of("text"), with_a_tool, CALL, "ab", content="Hi")
    assert '{"mean": 4.5, "plot": "<PIL' in played.last_text
    assert any("image, which is not shown: this model reads only" in one for one in notices.recent_warnings())
    played = await play(folder_of("text"), asking, content="Hi", fails=True)
    assert "image, but this model reads only text" in played.answer.error


async def test_a_request_gets_a_400_for_a_bad_image_and_nothing_is_fetched_or_read(folder_of, tmp_path):
    (path := tmp_path / "b.png").write_bytes(B.data)
    connections = []
    server = await asyncio.start_server(lambda _, writer: connections.append(writer.close()), "127.0.0.1", 0)
    address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/b.png"
    cases = [
        ([part(address)], "messages[0].content[0]: the image is an address, and no address is fetched"),
        ([part(str(path))], "no file is read"),
        ([part(path.as_uri())], "no file is read"),
        ([{"type": "image", "path": str(path)}], "no file is read"),
        ([part(B.data[:60])], "cannot be read"),
        ([part(b"not an image")], "not in a format that is read"),
        ([part(B.data + bytes(20_000))], "images.max_mb is 0.01"),
        ([part(picture(0, (200, 200)))], "images.max_pixels is 10000"),
        ([part(picture(0, (402, 2)))], "refused by the model's processor"),
        ([part(B)] * (MOST_IMAGES + 1), "501 images, and the limit is 500"),
    ]

    async def agent(episode):
        async with openai_of(episode) as client, anthropic_of(episode) as other:
            for content, words in cases:
                with pytest.raises(openai.BadRequestError) as refusal:
                    await client.chat.completions.create(model="m", messages=[said("user", content)])
                assert words in refusal.value.body["message"]
            with pytest.raises(openai.BadRequestError, match="no address is fetched"):
                await client.responses.create(
                    model="m", input=[said("user", [{"type": "input_image", "image_url": address}])]
                )
            with pytest.raises(anthropic.BadRequestError, match="no address is fetched"):
                content = [{"type": "image", "source": {"type": "url", "url": address}}]
                await other.messages.create(model="m", max_tokens=9, messages=[said("user", content)])
            with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\].type is"):
                await client.chat.completions.create(
                    model="m", messages=[said("assistant", [part(B)]), said("user", "a")]
                )
            await client.chat.completions.create(model="m", messages=episode.messages)

    async with server:
        played = await play(
            folder_of("qwen3_vl"), agent, settings=["images.max_mb=0.01", "images.max_pixels=10000"]
        )
    assert played.seen == [[A]] and not connections


async def test_the_limit_on_a_request_leaves_room_for_images_and_no_more_for_text(folder_of):
    large = Image.of(B.data + bytes(9_000_000))

    async def agent(episode):
        async with openai_of(episode) as client:
            await client.chat.completions.create(model="m", messages=[said("user", [part(large)])])
            with pytest.raises(openai.APIStatusError, match="Even without its images") as refusal:
                await client.chat.completions.create(model="m", messages=[said("user", "x" * 9_000_000)])
            assert refusal.value.status_code == 413

    assert (await play(folder_of("qwen3_vl"), agent)).paths == [[large]]


async def test_an_images_tokens_count_against_the_limits(folder_of):
    async def workflow(episode):
        await episode.generate()
        assert not await episode.tell(B.data)

    assert (
        await play(folder_of("gemma4"), workflow, settings=["rollout.max_prompt_tokens=60"])
    ).done.discarded == "prompt_too_long"
    assert (await play(folder_of("gemma4"), workflow, settings=["rollout.max_new_tokens=60"])).paths == [[A]]


async def test_a_grader_gets_a_word_in_place_of_an_image(folder_of):
    async def workflow(episode):
        await episode.grade(await episode.generate())

    judge = ["reward.function=judge", "reward.judge.url=http://a.invalid/v1", "reward.judge.model=m"]
    (grade,) = (await play(folder_of("qwen3_vl"), workflow, settings=judge)).grades
    assert "<|vision_start|>[image]<|vision_end|>What is it?" in grade.prompt
    assert Prompt.from_json(grade.details.prompt_json).content == [said("user", "[image]What is it?")]
    assert grade.details.whole_prompt is None  # it is the same text


async def test_a_workflow_can_use_the_rows_image_and_its_grader_still_gets_it_by_digest(folder_of):
    async def workflow(episode):
        assert episode.row == {"image": url(A)} and episode.images == [pixels(A)]
        await episode.grade(await episode.generate(), {"turns": 1})
        await episode.grade("ab", episode.row | {"turns": 1})

    grades = (await play(folder_of("qwen3_vl"), workflow)).grades
    assert [json.loads(grade.columns_json) for grade in grades] == [{"image": A.marker, "turns": 1}] * 2


async def test_a_supervised_rows_images_are_scored_and_recorded(folder_of):
    replies = [said("assistant", "a"), said("user", B.marker), said("assistant", "b")]
    played = await play(
        folder_of("idefics3"),
        None,
        replies=replies,
        settings=["algorithm.preset=sft", "rollout.workflow=single_turn"],
    )
    assert [prompt.media for prompt in played.inputs] == [(A.digest,), (A.digest, B.digest)]
    assert played.paths == [[A, B]] and len(played.done.group.prompt_images) == 1

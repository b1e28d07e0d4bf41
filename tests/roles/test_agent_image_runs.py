"""A whole run in which an agent's own program is shown a row's image, and then brings another."""

import sys

import pytest
import torch

from areal_bus.images import Image, ImageToken
from areal_bus.records import NOT_SAMPLED
from areal_bus.store.kept_images import read_image
from areal_bus.store.rollouts import read_batch
from tests.support.runs import write_rows
from tests.support.seeing import load_plain, plain_logprobs
from tests.support.vision import checkpoint, picture

AGENT = """
import base64, json, os, sys, urllib.request

def ask(messages):
    body = json.dumps({"model": "policy", "messages": messages, "max_tokens": 5}).encode()
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["choices"][0]["message"]

messages = json.load(sys.stdin)["messages"]
url = "data:image/png;base64," + base64.b64encode(open(sys.argv[1], "rb").read()).decode()
messages += [ask(messages), {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
print(ask(messages)["content"])
"""


def with_images(path, folder):
    ids = path.ids.tolist()
    for span in path.images:
        places = [place for place in range(span.start, span.end) if ids[place] == span.token]
        for index, place in enumerate(places):
            ids[place] = ImageToken(span.token, read_image(folder, span.digest), index)
    return ids


@pytest.mark.families
@torch.no_grad()
def test_each_reply_was_sampled_with_the_images_that_its_record_names(run, tmp_path):
    model = checkpoint("qwen3_vl", tmp_path / "model", dtype=torch.float32)
    files = [picture(seed, (64, 96)) for seed in range(5)]
    for number, data in enumerate(files):
        (run.home / f"{number}.png").write_bytes(data)
    write_rows(run.data, [{"question": "What?", "image": f"{number}.png"} for number in range(4)])
    (agent := run.home / "agent.py").write_text(AGENT)
    command = f"rollout.command=[{sys.executable}, {agent}, {run.home}/4.png]"
    run.finish(f"model={model}", command, "rollout.max_new_tokens=100", "train.steps=2")

    digests, gaps = [Image.of(data).digest for data in files], []
    plain = {version: load_plain(folder) for version, folder in run.folder.numbered("weights").items()}
    for group in (group for file in run.folder.numbered("rollouts").values() for group in read_batch(file)):
        for answer in group.answers:
            paths = answer.paths(group.prompt_of(answer), group.prompt_images_of(answer))
            first, second = (span.digest for span in paths[-1].images)
            assert first in digests[:4] and second == digests[4] and not answer.error
            for path in paths:
                ids, versions = with_images(path, run.folder), answer.versions[path.own]
                for version in set(versions) - {NOT_SAMPLED}:
                    fresh = plain_logprobs(plain[version], model, ids[: path.shared], ids[path.shared :])
                    gaps += abs(fresh.numpy() - answer.logprobs[path.own])[versions == version].tolist()
    assert len(gaps) > 50 and max(gaps) < 1e-3

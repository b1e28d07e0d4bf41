"""Episodes with images, and their logprobs by plain transformers: a whole sequence at a time."""

import inspect
import random
from functools import cache
from unittest import mock

import torch
from transformers import AutoModelForImageTextToText

from areal_bus import Config
from areal_bus.config.images import ImagesConfig
from areal_bus.engines.protocol import Completion
from areal_bus.images import ImageToken, images_in
from areal_bus.models.image_processor import ImageProcessor
from areal_bus.records import Group
from areal_bus.rollout.tree import EpisodeTree
from areal_bus.store.folder import RunFolder
from areal_bus.store.kept_images import write_image
from tests.support import vision
from tests.support.vision import image

WIDE, TALL, OTHER_WIDE = image(1, (128, 64)), image(2, (60, 96)), image(3, (128, 64))


def checkpoint(family, folder, seed):
    experts = {"num_experts": 4, "num_experts_per_tok": 2}
    experts |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    hybrid = vision.FAMILIES["qwen3_5"]
    text = hybrid["text"] | {"linear_key_head_dim": 64, "linear_value_head_dim": 64}  # vLLM's smallest
    hybrids = {"qwen3_5": hybrid | {"text": text}, "qwen3_5_moe": hybrid | {"text": text | experts}}
    with mock.patch.dict(vision.FAMILIES, hybrids):
        return vision.checkpoint(family, folder, seed)


def config_for(model, output="unused", **sections):
    settings = {"rollout": {"max_new_tokens": 400}, "algorithm": {"average": "token"}} | sections
    return Config(model=str(model), output=str(output), data={"train": "unused"}, **settings)


@cache
def processor_of(model):
    return ImageProcessor(model, ImagesConfig())


def words(count, seed):
    return random.Random(seed).choices(range(256), k=count)


def shown(model, *parts):
    """Ids for images and for numbers of words, in turn."""
    pieces = (words(part, part) if isinstance(part, int) else processor_of(model).ids(part) for part in parts)
    return [token for piece in pieces for token in piece]


def load_plain(model):
    return AutoModelForImageTextToText.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )


def plain_logprobs(plain, model, context, reply):
    ids = [*context, *reply[:-1]]
    arguments = processor_of(model).tensors(images_in(ids))
    for name in {"token_type_ids", "mm_token_type_ids"} & set(inspect.signature(plain.forward).parameters):
        arguments[name] = torch.tensor([[isinstance(token, ImageToken) for token in ids]]).long()
    logits = plain(input_ids=torch.tensor([ids]), use_cache=False, **arguments).logits[0, len(context) - 1 :]
    return logits.log_softmax(-1)[range(len(reply)), reply]


def episodes(model):
    """For each group, each answer's calls: a context and a reply.

    One group has two images in its prompt, and one has none. In the last, the same words come with different
    images of one size, later turns bring images, and an episode branches to show another.
    """
    two, text = shown(model, 3, WIDE, 2, TALL, 4), shown(model, 6)
    start, reply = shown(model, 5, WIDE, 3), words(4, 40)
    turn = [*start, *reply]
    return [
        [[(two, words(count, 10 + count))] for count in (1, 5, 3)],
        [[(text, words(count, 20 + count))] for count in (4, 2)],
        [
            [(start, words(3, 30))],
            [(shown(model, 5, OTHER_WIDE, 3), words(3, 30))],
            [
                (start, reply),
                ([*turn, *shown(model, 2, OTHER_WIDE, 3)], words(4, 41)),
                ([*turn, *shown(model, 2, WIDE, 3)], words(2, 42)),
                ([*start, *shown(model, 1, TALL, 2)], words(3, 43)),
            ],
        ],
    ]


def batch_of(groups, logprobs_of, output):
    """Rewards rise within each group. The images go where a trainer finds them."""
    output.mkdir(exist_ok=True)
    batch = []
    for group in groups:
        answers = []
        for reward, calls in enumerate(group):
            tree = EpisodeTree()
            for context, reply in calls:
                tree.add(
                    context, Completion(reply, logprobs_of(context, reply), [0] * len(reply)), len(context)
                )
            for seen in tree.images():
                write_image(RunFolder(output), seen)
            answers.append(tree.answer(float(reward**2), False, None))
        batch.append(Group(answers=answers))
    return batch

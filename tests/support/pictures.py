"""Stored groups that have seen images, in the tiny text model's tokens."""

from areal_bus.engines.protocol import Completion
from areal_bus.images import ImageToken
from areal_bus.records import Group
from areal_bus.rollout.tree import EpisodeTree
from tests.support.models import make_tokenizer


def ids_of(*parts):
    """Each image is 64 placeholders, whose id is that of a "7"."""

    def encode(text):
        return make_tokenizer().encode(text, add_special_tokens=False)

    (seven,) = encode("7")
    pieces = (
        encode(part) if isinstance(part, str) else [ImageToken(seven, part, index) for index in range(64)]
        for part in parts
    )
    return [token for piece in pieces for token in piece]


def group_seeing(first, later=None):
    """`first` is in the prompt, and `later` follows the first reply, as a tool's result does."""
    tree, context, reply = EpisodeTree(), ids_of("what is ", first, "?"), ids_of("red")
    for added in [[], ids_of(" see ", later)] if later else [[]]:
        context = context + added
        tree.add(context, Completion(reply, [0.0] * len(reply), [0] * len(reply)), len(context))
        context = context + reply
    return Group(answers=[tree.answer(1.0, False, None)])

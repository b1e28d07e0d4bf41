"""What the scripted model says to the agents. No reply spaces its JSON as a template or a client would."""

import json

from tests.agents.scripted_model import PAUSE


def call(name, **arguments):
    return ['<tool_call>\n{"name": "', *required_call(name, **arguments)]


def required_call(name, **arguments):
    """Where a request requires a call, the prompt has begun it."""
    text = json.dumps(arguments, separators=(" ,", ":"))
    return [f'{name}",', PAUSE, '"arguments"', ":", text, "}\n", "</tool_call>"]


SCRIPT = {
    # A call with no reasoning, a call with reasoning, and an answer. Each needs the result of the one before.
    "bolts": call("count_stock", item="bolts"),
    "4127": ["<think>\nNow for", " the nuts.\n</think>\n\n", *call("count_stock", item="nuts")],
    "9313": ["There are", PAUSE, "134", "40", " in", " total", "."],
    # The same for smolagents, whose answer is a call too.
    "screws": required_call("count_stock", item="screws"),
    "2650": required_call("count_stock", item="washers"),
    "7081": required_call("final_answer", answer="9731"),
    # For the agents in modes/. A stop string ends each program.
    "rivets": [
        "Thought: I will",
        PAUSE,
        "look.\n<code>",
        '\nprint(count_stock("rivets"))\n</co',
        "de> and",
        " on",
    ],
    "5846": ["Thought: I", PAUSE, "know.\n<code>", "\nfinal_answer(5846)\n", "</code>", " and on"],
    "hinges": ['{"total":', PAUSE, "12", "}"],
    "clamps": required_call("Total", total=34),
    "refund": call("transfer_to_manager"),
    "invoice": ["It is", PAUSE, "signed", "."],
}

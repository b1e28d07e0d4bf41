from areal_bus import Episode


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return int(a) * int(b)


def worked_example(question: str, a: int, b: int) -> list[dict]:
    call = {
        "id": f"call{a:05}",
        "type": "function",
        "function": {"name": "multiply", "arguments": {"a": a, "b": b}},
    }
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": str(a * b)},
        {"role": "assistant", "content": f"The answer is {a * b}."},
    ]


# A model this small has never seen a tool. After these it calls one just often enough to learn.
EXAMPLES = [
    *worked_example("What is 512 times 37?", 512, 37),
    *worked_example("A box holds 64 pens. How many pens are in 219 boxes?", 64, 219),
]


async def with_a_calculator(episode: Episode) -> float:
    return await episode.grade(await episode.use_tools([multiply], EXAMPLES + episode.messages))

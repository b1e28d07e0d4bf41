"""A stand-in for a judge, so that the example runs with no account and no second model.

It speaks OpenAI's chat API, but has no model behind it: its score is the share of digits in the response.
"""

import argparse
import asyncio
import re

from aiohttp import web


def judgement(messages):
    code, response = re.search(
        r"(?s)<response-(\w+)>\n(.*)\n</response-\1>", messages[-1]["content"]
    ).groups()
    digits = sum(map(str.isdigit, response))
    score = 10 * digits / max(len(response), 1)
    return f"{digits} of its {len(response)} characters are digits.\nScore-{code}: {score:.2f}"


def completion(text, finish_reason="stop"):
    message = {"role": "assistant", "content": text}
    return web.json_response({"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8411)
    parser.add_argument("--delay", type=float, default=0, help="seconds before each reply")
    options = parser.parse_args()

    async def reply(request):
        await asyncio.sleep(options.delay)
        return completion(judgement((await request.json())["messages"]))

    app = web.Application()
    app.router.add_post("/v1/chat/completions", reply)
    web.run_app(app, host="127.0.0.1", port=options.port, backlog=1024)

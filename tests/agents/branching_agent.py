"""An agent that starts in a moment, and whose episodes branch in every way. Also its reward."""

import json
import os
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

TOOL = {"type": "function", "function": {"name": "count_stock", "parameters": {"type": "object"}}}


def ask(*messages):
    request = Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"model": "policy", "messages": messages, "tools": [TOOL], "temperature": 0}).encode(),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"},
    )
    with urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]


def arbitrary(prompt, completion, prompt_ids, completion_ids):
    """The answers differ only as tokens. Without different rewards, the weights would never change."""
    return zlib.crc32(bytes(str(completion_ids), "ascii")) / 2**32


def main():
    question = {"role": "user", "content": f"{json.load(sys.stdin)['question']} Count the bolts."}
    reply = ask(question)
    ask(question, reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "4127"})
    ask({"role": "system", "content": "You sign every invoice."}, question)
    summary = {"role": "user", "content": "You have found 4127 and 9313."}
    with ThreadPoolExecutor() as pool:
        for answer in [pool.submit(ask, question, summary) for _ in range(2)]:
            print(answer.result()["content"])


if __name__ == "__main__":
    main()

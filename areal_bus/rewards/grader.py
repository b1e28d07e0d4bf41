"""One grader process: a JSON line in for each answer, and a JSON line out."""

import asyncio
import inspect
import json
import math
import os
import sys
import traceback
from typing import Any

from areal_bus.errors import UserError
from areal_bus.launch.lifetime import die_with_parent
from areal_bus.rewards.functions import RewardFunction, load_reward

_LONGEST_ERROR = 4000


def grade(function: RewardFunction, response: str, columns: dict[str, Any]) -> dict[str, Any]:
    columns.pop("response", None)
    try:
        reward: Any = function(response, **columns)
        if inspect.iscoroutine(reward):
            reward = asyncio.run(reward)
        if not hasattr(reward, "__float__") or not math.isfinite(reward):
            return {"error": f"the reward function returned {reward!r:.200}, not a finite number"}
        return {"reward": float(reward)}
    except Exception:
        return {"error": traceback.format_exc()[-_LONGEST_ERROR:]}


def main(spec: str) -> None:
    die_with_parent()
    # The pipes move out of the way of a reward function that prints or reads.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        function = load_reward(spec)
    except UserError as error:
        print(json.dumps({"error": str(error)[:_LONGEST_ERROR]}), file=replies, flush=True)
        return
    print("{}", file=replies, flush=True)
    for line in requests:
        response, columns_json = json.loads(line)
        print(json.dumps(grade(function, response, json.loads(columns_json))), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

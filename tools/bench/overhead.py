"""The generator role on each engine against bare vLLM, on the same requests with one thread each.

usage: python -m tools.bench.overhead [MODEL]
"""

import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from areal_bus import load_config
from areal_bus.data.dataset import DataSet
from areal_bus.models.source import context_tokens, find_model
from areal_bus.rollout.chat import Chat
from tests.support.processes import until
from tests.support.runs import Run, read_rows, scratch_run
from tools.bench.figures import STANDARD_MODEL, ratios, spread

ROUNDS, TASKS, ANSWERS = 3, 8, 8
REQUESTS = [
    "data={train: 'builtin:word_problems/train', shuffle: false}",
    f"rollout={{group_size: {ANSWERS}, max_new_tokens: 48}}",
    f"train={{steps: 1, batch_size: {TASKS}}}",
    "reward.function=math",
    "bus.heartbeat_s=1",
]


def role_rate(run: Run, engine: str, overrides: Sequence[str]) -> float:
    """From the first lease to the last graded group, as the tap saw them."""
    roles = [
        run.controller(*REQUESTS, f"generator.engine={engine}", *overrides),
        run.worker("reward"),
        run.worker("trainer"),
    ]
    tap = run.command("tap", run.folder.path, "--json")
    until(lambda: tap.out and sum(worker.ready for worker in run.status().workers) == len(roles))
    roles.append(run.worker("generator"))
    while tap.out.count('"GroupDone"') < TASKS:
        assert roles[-1].running, roles[-1].err
        time.sleep(0.5)
    for process in (*roles, tap):
        process.kill()
    events = read_rows(tap.out.rpartition("\n")[0])
    leases, groups = (
        [event for event in events if event["event"] == kind] for kind in ("Generate", "GroupDone")
    )
    return float(sum(group["tokens"] for group in groups) / (groups[-1]["time"] - leases[0]["time"]))


def bare_rate(settings: Path) -> float:
    from areal_bus.engines.vllm_engine import CPU_ENVIRONMENT, engine_arguments

    on_gpu = torch.cuda.is_available()
    os.environ.update({} if on_gpu else CPU_ENVIRONMENT)
    from vllm import LLM, SamplingParams

    from areal_bus.rollout.sampler import turn_seed

    config = load_config(settings, REQUESTS)
    model, tasks = Path(config.model), DataSet(config.data.train, config)
    chat = Chat(model, config.data)
    llm = LLM(**engine_arguments(config, model, context_tokens(config, model), 0.5 if on_gpu else None))
    prompts = [{"prompt_token_ids": chat.encode(tasks[row]).ids} for row in range(TASKS)]
    common = {
        "max_tokens": 48,
        "stop_token_ids": list(chat.stop_ids),
        "ignore_eos": True,
        "logprobs": 0,
        "detokenize": False,
    }
    seeds = [
        turn_seed(config.seed, f"g{row}.0/{answer}", 0) for row in range(TASKS) for answer in range(ANSWERS)
    ]
    began = time.monotonic()
    results = llm.generate(
        [prompt for prompt in prompts for _ in range(ANSWERS)],
        [SamplingParams(seed=seed, **common) for seed in seeds],
        use_tqdm=False,
    )
    return sum(len(result.outputs[0].token_ids) for result in results) / (time.monotonic() - began)


def one_round(model: Path, overrides: Sequence[str] = ()) -> Iterator[tuple[str, float]]:
    with scratch_run(torch.cuda.is_available()) as template:
        for engine in ("torch", "vllm"):
            run = Run(template.command, template.home / engine, model)
            yield engine, role_rate(run, engine, overrides)
        bare = [sys.executable, "-m", "tools.bench.overhead", "--bare", str(run.config)]
        printed = subprocess.run(bare, capture_output=True, text=True, check=True).stdout
        yield "bare", float(printed.rpartition("rate=")[2].split()[0])


def main(model: Path) -> None:
    rates = defaultdict(list)
    for _ in range(ROUNDS):
        for name, rate in one_round(model):
            rates[name].append(rate)
        print({name: round(found[-1], 1) for name, found in rates.items()}, flush=True)
    print(f"bare vLLM: {spread(rates['bare'], 0)} tokens/s")
    for engine in ("vllm", "torch"):
        share = ratios(rates[engine], rates["bare"])
        print(f"the role on {engine}: {spread(rates[engine], 0)}, or {share} of it")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--bare"]:
        print(f"rate={bare_rate(Path(sys.argv[2]))}")
    else:
        main(find_model(sys.argv[1] if sys.argv[1:] else STANDARD_MODEL))

"""TRL's AsyncGRPOTrainer on one of our configs, on a CPU, with a vLLM server of its own on loopback.

usage: python -m tools.bench.trl_async_side CONFIG ASYNC_GRPO_SETTINGS_AS_JSON

The settings may also hold `server_threads` (half of the cores by default) and `trainer_threads` (all of
them), which is how our own generator and trainer share a machine. Four parts of TRL are substituted:

- Attention. Its tree packing calls a FlashAttention kernel for CUDA. SDPA does the same work, on the same
  segments, so a group's prompt is still computed once.
- Weight transfer. NCCL needs GPUs, so the server reloads a safetensors file, as ours does. Pausing and
  resuming are TRL's, which keep the KV cache.
- Batches. TRL fills a micro-batch to a number of tokens. Here it holds `per_device_train_batch_size` answers,
  so that a step trains on as many as the config says.
- The device's peak FLOPS, which it asks CUDA for and only logs, are unknown.

TRL discards a group whose rewards are all equal, and samples another. Our trainer counts such a group in its
batch, and skips its computation. So `response_tokens` and `reward_mean`, which cover the answers trained on,
are not like ours. `sampled_response_tokens` and `sampled_reward_mean` are: they add the groups that were
discarded while the batch was filled.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.request import Request, urlopen

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as in our roles, and before torch loads

import datasets
import torch
import transformers
from safetensors.torch import save_file
from trl.generation.weight_transfer import WeightTransferClient
from trl.trainer import async_grpo_trainer as async_grpo
from trl.trainer.async_grpo_config import AsyncGRPOConfig

from areal_bus import Config, load_config
from areal_bus.data.dataset import DataSet
from areal_bus.engines.vllm_engine import CPU_ENVIRONMENT, engine_arguments
from areal_bus.models.source import context_tokens, find_model
from areal_bus.store.folder import RunFolder
from areal_bus.system.devices import cores
from tools.bench.rewards import trl_reward

SCORED_GROUPS = "scored_groups.jsonl"


def segment_attention(
    query_THD: torch.Tensor,
    key_KHD: torch.Tensor,
    value_KHD: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    softmax_scale: float | None,
    window_size: tuple[int, int],
    softcap: float | None = None,
    **_: Any,
) -> torch.Tensor:
    """Causal `flash_attn_varlen_func`: a segment's queries are the last positions of its keys."""
    if softcap or window_size != (-1, -1):
        raise NotImplementedError("sliding windows and soft-capped attention")
    queries = query_THD.transpose(0, 1)[None].split(cu_seqlens_q.diff().tolist(), 2)
    keys = key_KHD.transpose(0, 1)[None].split(cu_seqlens_k.diff().tolist(), 2)
    values = value_KHD.transpose(0, 1)[None].split(cu_seqlens_k.diff().tolist(), 2)
    outputs = []
    for query, key, value in zip(queries, keys, values, strict=True):
        mask_TK = torch.ones(query.size(2), key.size(2), dtype=torch.bool).tril(key.size(2) - query.size(2))
        with torch.autocast("cpu", enabled=False):  # as in our trainer: bf16's backward pass is far slower
            output_1HTD = torch.nn.functional.scaled_dot_product_attention(
                query.float(), key.float(), value.float(), mask_TK, scale=softmax_scale, enable_gqa=True
            )
        outputs.append(output_1HTD[0].transpose(0, 1))
    return torch.cat(outputs).to(query_THD.dtype)


class FileTransfer(WeightTransferClient):  # type: ignore[misc]
    """Leaves each step's weights where a run of ours would."""

    def __init__(self, folder: RunFolder, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._folder, self._step = folder, 0  # TRL also sends the weights that it starts with

    def init_weight_transfer(self) -> None:
        self.vllm.wait_for_server_ready()

    def send_weights(self, iterator: Iterator[tuple[str, torch.Tensor]]) -> None:
        weights = self._folder.weights(self._step)
        weights.mkdir(parents=True)
        save_file(dict(iterator), weights / "model.safetensors", {"format": "pt"})
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.resolve())}}
        request = Request(
            f"{self.vllm.server_url}/collective_rpc",
            json.dumps(call).encode(),
            {"Content-Type": "application/json"},
        )
        urlopen(request).close()
        self._folder.prune("weights", self._step - 1)
        self._step += 1


class RecordingLoop(async_grpo.AsyncRolloutLoop):  # type: ignore[misc]
    """Runs in TRL's rollout process, which tells the trainer only the id of a group that it discards."""

    def compute_advantages(self, group: Any) -> Any:
        tokens = [len(ids) for ids in group.completions_ids]
        with (Path(self.config.output_dir) / SCORED_GROUPS).open("a") as file:
            print(json.dumps([group.group_id, tokens, group.rewards.tolist()]), file=file)
        return super().compute_advantages(group)


class Trainer(async_grpo.AsyncGRPOTrainer):  # type: ignore[misc]
    loop_cls = RecordingLoop


class MicroBatch(NamedTuple):
    samples: list[dict[str, Any]]
    discarded_groups: set[int]


class CountingBatcher(torch.utils.data.IterableDataset[Any]):
    def __init__(self, size: int, filled: deque[MicroBatch], rollouts: Any, *_: Any) -> None:
        self._size, self._filled, self._rollouts = size, filled, rollouts

    def __iter__(self) -> Iterator[list[Any]]:
        row, discarded = async_grpo.TreeRow(), set[int]()
        for sample in self._rollouts:
            row.add(sample)
            if len(row.samples) == self._size:
                self._filled.append(MicroBatch(row.samples, self._rollouts.dropped_groups - discarded))
                discarded |= self._rollouts.dropped_groups
                yield [row]
                row = async_grpo.TreeRow()


class Recorder(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.filled: deque[MicroBatch] = deque()  # the data loader is a micro-batch ahead of training

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        (self._folder.path / "started").touch()

    def on_step_end(self, settings: Any, *_: Any, **__: Any) -> None:
        batch = [self.filled.popleft() for _ in range(settings.gradient_accumulation_steps)]
        samples = [sample for micro_batch in batch for sample in micro_batch.samples]
        tokens = [int(sample["completion_mask"].sum()) for sample in samples]
        rewards = [sample["metrics"]["reward_trained"] for sample in samples]
        row = {"response_tokens": sum(tokens), "reward_mean": statistics.fmean(rewards)}
        whole_lines = (self._folder.path / SCORED_GROUPS).read_text().rpartition("\n")[0].splitlines()
        for group_id, group_tokens, group_rewards in map(json.loads, whole_lines):
            if any(group_id in micro_batch.discarded_groups for micro_batch in batch):
                tokens += group_tokens
                rewards += group_rewards
        row |= {
            "sampled_answers": len(tokens),
            "sampled_response_tokens": sum(tokens),
            "sampled_reward_mean": statistics.fmean(rewards),
        }
        with self._folder.metrics.open("a") as file:
            print(json.dumps(row), file=file)


@contextmanager
def vllm_server(config: Config, model: Path, dtype: str, threads: int) -> Iterator[str]:
    """Its address, once it listens. It gets the memory and the limits that our own vLLM engine would."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ours = engine_arguments(config, model, context_tokens(config, model), None) | {"dtype": dtype}
    shared = "dtype max_model_len max_num_seqs kv_cache_memory_bytes generation_config logprobs_mode"
    options = [f"--{name}={ours[name]}" for name in shared.split()]
    options += ["--no-enable-chunked-prefill", f"--max_num_batched_tokens={ours['max_num_batched_tokens']}"]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--enforce-eager"]
    environment = {
        "OMP_NUM_THREADS": str(threads),
        "VLLM_SERVER_DEV_MODE": "1",  # for /pause, /resume and /collective_rpc
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    server = subprocess.Popen(
        [*command, *options, "--host=127.0.0.1", f"--port={port}", "--disable-uvicorn-access-log"],
        env=os.environ | CPU_ENVIRONMENT | environment,
    )
    try:
        while not _listens(port):
            if server.poll() is not None:
                raise RuntimeError("vLLM's server did not start. Its messages are above.")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def trl_settings(config: Config, model: Path, tasks: list[dict[str, Any]], chosen: dict[str, Any]) -> Any:
    settings: dict[str, Any] = {
        "seed": config.seed,
        "max_steps": config.train.steps,
        "learning_rate": config.train.lr,
        "num_generations": config.rollout.group_size,
        "per_device_train_batch_size": config.rollout.group_size,
        "gradient_accumulation_steps": config.train.batch_size,
        "max_completion_length": config.rollout.max_new_tokens,
        "temperature": config.rollout.temperature,
        "max_staleness": config.staleness.max,
        "max_concurrent_rollouts": config.generator.max_concurrent,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "bf16": False,
        "dtype": "float32",
        "save_strategy": "no",
        "report_to": [],
    } | chosen
    # Until it has measured a step, TRL samples as far ahead as micro-batches of `token_budget` would need.
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompts = tokenizer.apply_chat_template(
        [task["prompt"] for task in tasks[:100]], add_generation_prompt=True, return_dict=False
    )
    length = round(statistics.fmean(map(len, prompts))) + settings["max_completion_length"]
    return {"token_budget": length * settings["per_device_train_batch_size"]} | settings


def main(config: Config, chosen: dict[str, Any]) -> None:
    model, folder = find_model(config.model), RunFolder(config.output)
    tasks = [
        {"prompt": task["messages"], "answer": task["answer"]}
        for task in DataSet(config.data.train, config).as_understood()
    ]
    trainer_threads = chosen.pop("trainer_threads", cores())
    server_threads = chosen.pop("server_threads", max(cores() // 2, 1))
    dtype = "bfloat16" if chosen.get("bf16") else chosen.get("dtype", "float32")
    with vllm_server(config, model, dtype, server_threads) as address:
        settings = AsyncGRPOConfig(
            config.output, vllm_server_base_url=address, **trl_settings(config, model, tasks, chosen)
        )
        recorder = Recorder(folder)
        async_grpo.get_peak_flops_per_device = lambda *_: None
        async_grpo._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=segment_attention)
        async_grpo.WeightTransferClient = partial(FileTransfer, folder)
        async_grpo.TokenBudgetBatcher = partial(
            CountingBatcher, settings.per_device_train_batch_size, recorder.filled
        )
        trainer = Trainer(str(model), trl_reward(config), settings, datasets.Dataset.from_list(tasks))
        trainer.add_callback(recorder)  # after TRL's own, which start the rollouts and send the weights
        torch.set_num_threads(trainer_threads)
        trainer.train()


if __name__ == "__main__":
    main(load_config(sys.argv[1]), json.loads(sys.argv[2]))

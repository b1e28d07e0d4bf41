"""The trainer's peak memory in one micro-batch, at the usual length and at ten times that.

usage: python -m tools.bench.attention_memory [MODEL ...]

Each figure comes from a fresh process, and is what one answer adds to the weights and Adam's state.
"""

import ctypes
import logging
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import structlog
import torch
import transformers

from areal_bus import Config
from areal_bus.config.schema import TrainConfig
from areal_bus.learning.learner import Learner
from areal_bus.records import Answer, Group, pack_ids
from tests.support.models import SHAPE, make_model
from tools.bench.trainer_memory import kilobytes

USUAL = TrainConfig.model_fields["micro_batch_tokens"].default
EAGER_LENGTHS = (USUAL // 2, USUAL)  # at ten times, one layer's scores alone would take 13 GB
PROMPT = 48
_M_MMAP_THRESHOLD = -3
_WINDOW = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "mistral": {"sliding_window": 128},
    "gemma3_text": _WINDOW,
    "gpt_oss": _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma2": _WINDOW,
    "deepseek_v3": _LATENT | {"v_head_dim": 32, "head_dim": None, "num_key_value_heads": 2},
    "qwen3_next": _LINEAR | _EXPERTS | {"num_experts_per_tok": 2},
    "qwen3_5_text": _LINEAR,
}


def quieten() -> None:
    transformers.logging.disable_progress_bar()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))


def peak(step: Callable[[int], object], tokens: int) -> tuple[float, float]:
    """Megabytes and the processor's seconds. A short step first loads the code that any step needs."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # so that a freed tensor stops counting
    step(300)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = kilobytes("VmRSS"), time.process_time()
    step(tokens)
    return (kilobytes("VmHWM") - before) / 1e3, time.process_time() - start


def random_ids(count: int) -> list[int]:
    return torch.randint(SHAPE["vocab_size"], (count,), generator=torch.Generator().manual_seed(0)).tolist()


def trainer(model: Path, tokens: int) -> tuple[float, float]:
    settings = {"data": {"train": "unused"}, "train": {"micro_batch_tokens": tokens}, "dtype": "float32"}
    learner = Learner(Config(model=str(model), output="unused", **settings), model, on_gpu=False)
    if not learner.policy.model.packs:
        raise RuntimeError(f"{model.name} runs one sequence at a time")

    def step(size: int) -> None:
        lengths = (size - PROMPT - 1, 1)  # the second answer gives the first an advantage
        answers = [Answer.of(random_ids(n), [-3.0] * n, [0] * n, float(n > 1)) for n in lengths]
        learner.step([Group(raw_prompt_ids=pack_ids(random_ids(PROMPT)), answers=answers)])

    return peak(step, tokens)


def eager(model: Path, tokens: int) -> tuple[float, float]:
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )

    def step(size: int) -> None:
        ids = torch.tensor([random_ids(size)])
        plain(ids, labels=ids, use_cache=False).loss.backward()

    return peak(step, tokens)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(MODELS):
        sys.exit(f"There is no model {min(unknown)}. Choose from {', '.join(MODELS)}.")
    quieten()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["areal_bus.learning.learner", "tests.support.models"])
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, quieten, max_tasks_per_child=1) as pool,
    ):
        for kind in sys.argv[1:] or MODELS:
            model = make_model(Path(folder, kind), kind, max_position_embeddings=16 * USUAL, **MODELS[kind])
            for side, lengths in ((trainer, (USUAL, 10 * USUAL)), (eager, EAGER_LENGTHS)):
                results = [pool.submit(side, model, tokens).result() for tokens in lengths]
                figures = (
                    f"{tokens} tokens {megabytes:.0f} MB {seconds:.1f} s"
                    for tokens, (megabytes, seconds) in zip(lengths, results, strict=True)
                )
                ratio = results[1][0] / results[0][0]
                print(f"{kind}, {side.__name__}: {', '.join(figures)}, memory x{ratio:.1f}", flush=True)

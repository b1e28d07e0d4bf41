"""Host memory that a node's ranks take to load a model and to write a version, beyond their shards.

usage: python -m tools.bench.shard_memory [--ranks 4] [--tree OTHER_CHECKOUT]

On a CPU the shards lie in host memory too, so the bytes sharded so far are subtracted from each sample of
the ranks' PSS. What is left is what a node with GPUs would need. The optimizer and the kernels' trial passes
are left out, because they too take memory on the device.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

_SHARED = {"vocab_size": 4096, "hidden_size": 512, "num_hidden_layers": 16, "num_attention_heads": 8}
_SHARED |= {"num_key_value_heads": 2, "head_dim": 64}
MODELS = {
    "qwen3_moe": _SHARED | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192},
    "qwen3": _SHARED | {"intermediate_size": 6144},
}
_PHASES = ("warming up", "loading", "writing")
_M_MMAP_THRESHOLD = -3
_FORKS = multiprocessing.get_context("fork")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--tree", help="a checkout to measure instead of this one")
    options = parser.parse_args()
    if options.tree:
        sys.path.insert(0, options.tree)
    import areal_bus.learning.learner  # noqa: F401 - only now, so that it comes from that tree

    gc.freeze()  # or a collection in a rank would copy the pages of all that it has inherited
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    print("Peaks in copies of the model's files, with the KL reference.\n")
    print("| Model | MB | Phase | PSS | Of that, not mapped files |\n|---|---|---|---|---|")
    for kind, shape in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            # In another process, or the ranks would inherit the memory that it frees, and reuse it unseen.
            maker = _FORKS.Process(target=_make_models, args=(Path(folder), kind, shape))
            maker.start()
            maker.join()
            size = Path(folder, "model", "model.safetensors").stat().st_size
            for phase, (total, own) in _peaks(Path(folder), options.ranks).items():
                print(
                    f"| {kind} | {size / 1e6:.0f} | {phase} | {total / size:.2f} | {own / size:.2f} |",
                    flush=True,
                )


def _make_models(folder: Path, kind: str, shape: dict[str, int]) -> None:
    values = (0.02 * torch.randn(1 << 23)).bfloat16()  # every tensor takes a part, which is quicker
    for name, layers in (("small", 1), ("model", shape["num_hidden_layers"])):
        config = transformers.AutoConfig.for_model(kind, **shape | {"num_hidden_layers": layers})
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for weight in model.to_empty(device="cpu").parameters():
            weight.data.copy_(values[: weight.numel()].view(weight.shape))
        model.save_pretrained(folder / name)


def _peaks(folder: Path, count: int) -> dict[str, tuple[int, int]]:
    sharded, reached, barrier = _FORKS.Array("q", count), _FORKS.Value("i", 0), _FORKS.Barrier(count + 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shared = count, listener, folder, sharded, reached, barrier
        ranks = [_FORKS.Process(target=_rank, args=(rank, *shared), daemon=True) for rank in range(count)]
        for rank in ranks:
            rank.start()

    def sample() -> tuple[int, int]:
        texts = [Path(f"/proc/{rank.pid}/smaps_rollup").read_text() for rank in ranks]
        found = (re.findall(rf"^{name}: +(\d+)", "".join(texts), re.M) for name in ("Pss", "Pss_Anon"))
        total, own = (1024 * sum(map(int, sizes)) - sum(sharded[:]) for sizes in found)
        return total, own

    peaks = {}
    for number, phase in enumerate(_PHASES, 1):
        samples = [sample()]
        barrier.wait()
        while reached.value < number * count:
            if not all(rank.is_alive() for rank in ranks):
                raise SystemExit("a rank has died")
            samples.append(sample())
            time.sleep(0.02)
        total, own = (max(sizes) - sizes[0] for sizes in zip(*samples, strict=True))
        peaks[phase] = total, own
    barrier.wait()
    for rank in ranks:
        rank.join()
    return {phase: peaks[phase] for phase in _PHASES[1:]}


def _rank(
    rank: int, count: int, listener: Any, folder: Path, sharded: Any, reached: Any, barrier: Any
) -> None:
    from areal_bus import Config
    from areal_bus.events import Formation
    from areal_bus.learning import sharding
    from areal_bus.learning.learner import Learner
    from areal_bus.learning.ranks import Ranks
    from areal_bus.observe.logs import configure_logs

    configure_logs()
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # so that a freed tensor stops counting
    host, port = listener.getsockname()
    team = {"incarnation": 1, "rank": rank, "ranks": count, "checkpoint": 0}
    ranks = Ranks.connect(Formation(key="", leader_host=host, leader_port=port, **team), listener, False)
    fully_shard, learners = torch.distributed.fsdp.fully_shard, []

    def counting(module: Any, **options: Any) -> None:
        def shard_bytes() -> int:
            return sum(
                weight.to_local().nbytes for weight in module.parameters() if hasattr(weight, "to_local")
            )

        before = shard_bytes()
        fully_shard(module, **options)
        sharded[rank] += shard_bytes() - before

    def load(model: Path) -> None:
        settings: dict[str, Any] = {"data": {"train": "unused"}, "algorithm": {"kl_penalty": 0.1}}
        config = Config(model=str(model), output="unused", dtype="bfloat16", **settings)
        learners.append(Learner(config, model, False, ranks))

    steps: Any = (
        lambda: load(folder / "small"),
        lambda: load(folder / "model"),
        lambda: learners[1].publish(folder / "0", 0),
    )
    with (
        mock.patch.object(sharding, "fully_shard", counting),
        mock.patch.object(Learner, "_optimizer"),
        mock.patch("areal_bus.learning.kernels.choose_kernels", lambda *_: []),
        mock.patch("areal_bus.learning.learner.dither"),  # which only a CPU does
    ):
        for step in steps:
            barrier.wait()
            step()
            with reached.get_lock():
                reached.value += 1
    barrier.wait()
    os._exit(0)


if __name__ == "__main__":
    main()

"""The GPU tests, and the comparisons with a randomly initialised model of Qwen2 1.5B's shape.

usage: python -m tools.bench.gpu PEAK_BF16_TFLOPS      989 for an H100 SXM. It uses the first visible GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from areal_bus.models.source import parameter_count
from tools.bench import versus_trl
from tools.bench.figures import STANDARD_MODEL

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}

if __name__ == "__main__":
    if len(sys.argv) != 2 or not torch.cuda.is_available():
        sys.exit(__doc__)
    subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu"], check=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with tempfile.TemporaryDirectory() as model:
        transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SHAPE)).bfloat16().save_pretrained(model)
        transformers.AutoTokenizer.from_pretrained(STANDARD_MODEL).save_pretrained(model)
        for name in ("ideas", "overhead"):
            subprocess.run([sys.executable, "-m", f"tools.bench.{name}", model], check=True)
        subprocess.run([sys.executable, "-m", "tools.bench.swap", f"model={model}"], check=True)
        # A random model earns no reward, and we would skip its answers. The bonus makes us train on all.
        job = [
            "rollout.max_new_tokens=512",
            "train={batch_size: 16, micro_batch_tokens: 8192}",
            "algorithm.entropy_bonus=1e-6",
        ]
        job += [f"model={model}", "generator.max_concurrent=256"]
        rate = versus_trl.speed(job, json.dumps({"use_vllm": True, "vllm_mode": "colocate"}))
        # Two operations a weight to generate a token, and six to train on it.
        print(f"{8 * parameter_count(Path(model)) * rate / (float(sys.argv[1]) * 1e12):.1%} of peak FLOPs")

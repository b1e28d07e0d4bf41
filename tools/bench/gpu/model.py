"""A random model and its tokenizer, made with no network, and the settings to use it with."""

import itertools
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from areal_bus import Config, load_config
from tools.bench.gpu.job import Job

END = "<|endoftext|>"
TASKS = "data={train: 'builtin:word_problems/train', eval: null}"


def random_model(job: Job) -> Path:
    """It is made once, and kept for later pieces."""
    folder = Path(job.work) / f"model-{job.shape_name}"
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        config = transformers.Qwen2Config(
            **job.shape.model, tie_word_embeddings=True, max_position_embeddings=32768, eos_token_id=0
        )
        torch.manual_seed(0)
        with torch.device("cuda" if job.on_gpu else "cpu"):
            transformers.Qwen2ForCausalLM(config).bfloat16().save_pretrained(partial)
        torch.cuda.empty_cache()
        _tokenizer(config.vocab_size).save_pretrained(partial)
        partial.rename(folder)
    return folder


def _tokenizer(size: int) -> Any:
    """Text is read a byte at a time. The other ids spell made-up words, so that any answer can be decoded."""
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.chain([END], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    core = Tokenizer(models.BPE(dict(zip(tokens, range(size), strict=False)), []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, pad_token=END)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}Answer:"
    return tokenizer


def recipe(job: Job, *overrides: str) -> Config:
    """math-1.5b, on the random model."""
    return load_config("math-1.5b", [f"model={random_model(job)}", TASKS, *job.shape.recipe, *overrides])

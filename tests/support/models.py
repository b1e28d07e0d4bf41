"""Tiny random models, and the plain transformers forward pass that everything is compared with."""

import json
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END, OTHER_END = 0, 1
TOKENS = [
    "<end>",
    "<stop>",
    "<unk>",
    *"abcdefghijklmnopqrstuvwxyz0123456789 ?:",
    "ab",
    "ba",
    "aa",
    "bb",
    "cd",
    "dc",
]
MERGES = [tuple(token) for token in TOKENS[3:] if len(token) == 2]
SHAPE = {
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,  # large enough that other weights give clearly other logprobs
    "bos_token_id": END,
    "eos_token_id": END,
    "pad_token_id": END,
}


def make_tokenizer():
    core = Tokenizer(
        models.BPE({token: index for index, token in enumerate(TOKENS)}, MERGES, unk_token="<unk>")
    )
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", unk_token="<unk>"
    )
    tokenizer.chat_template = "{% for message in messages %}q:{{ message.content }}{% endfor %} a:"
    return tokenizer


def make_model(folder, kind="llama", seed=0, dtype=torch.float32, **shape):
    """It ships sampling settings that must be ignored, pads with its end token, and has two stop ids."""
    torch.manual_seed(seed)
    settings = {name: value for name, value in (SHAPE | shape).items() if value is not None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):  # zero at first, which would hide a reload that missed them
                parameter.normal_(std=0.1)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    generation = {"do_sample": True, "top_k": 3, "repetition_penalty": 1.5, "eos_token_id": [END, OTHER_END]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@cache
def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def plain_logprobs(model, prompt, response, temperature=1.0):
    prompt, response = [int(token) for token in prompt], [int(token) for token in response]
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]


@torch.no_grad()
def worst_logprob_gap(folders, prompt, ids, logprobs, versions, temperature=1.0):
    """Each token against a fresh forward pass of the version that it names."""
    assert len(ids) == len(logprobs) == len(versions) > 0
    fresh = {
        version: plain_logprobs(plain_model(folders[version]), prompt, ids, temperature)
        for version in set(versions) - {-1}
    }
    return max(
        abs(fresh[version][index].item() - logprobs[index])
        for index, version in enumerate(versions)
        if version >= 0
    )


def edit_config(folder, **changes):
    """A value of None removes its key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    removed = {key for key, value in changes.items() if value is None}
    (folder / "config.json").write_text(
        json.dumps({key: config[key] for key in config if key not in removed})
    )
    return folder


def edit_tensors(folder, changes):
    """A value of None removes its tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def overwrite_a_little(folder, name="model.safetensors"):
    """In place, and between two of the slices that the quick fingerprint reads."""
    size = (folder / name).stat().st_size
    assert size // 256 > 4096 + 128
    with (folder / name).open("r+b") as file:
        file.seek((size // 2 + 4096 + 32) // 4 * 4)
        file.write(bytes(32))

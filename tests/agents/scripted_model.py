"""A tiny Llama whose weights are set so that it follows a script, because a random one never calls a tool.

A script maps a *cue*, which is a word, to a reply, which is a list of pieces of text. One attention head
finds the latest cue of the script that is anywhere in the context. The output layer starts that cue's reply,
and then follows each piece with the next.

Each piece is two tokens that decode alike, and that the tokenizer never writes. The rest of the network is
random, and chooses between the two. So a logprob depends on the weights and on the whole context, and a reply
that was tokenised again could not pass for the sampled one.
"""

import json
from pydoc_data.topics import topics

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.support.chats import template

PAUSE = " "  # a model that stalls repeats this piece for ever
END = "<|im_end|>"
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_HEAD = 32
# The residual stream: the random part, two flags, the token's cue, the context's cue, and the token's piece.
_RANDOM, _ALWAYS, _IN_REPLY, _CUE, _FOUND, _PIECE, _WIDTH = 64, 64, 65, 66, 66 + _HEAD, 66 + 2 * _HEAD, 256
_CERTAIN = 60.0  # as a logit


def scripted_tokenizer(script):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator(topics.values(), trainer)  # any English, to keep long system prompts short
    saved = json.loads(core.to_str())
    vocabulary = saved["model"]["vocab"]
    for cue, reply in script.items():
        for place in range(len(reply)):
            for twin in _twins(script, cue, place):
                vocabulary[twin] = len(vocabulary)
    core = Tokenizer.from_str(json.dumps(saved))
    core.decoder = decoders.Sequence([decoders.Replace(Regex("※.*"), ""), decoders.ByteLevel()])
    core.add_special_tokens(["<|im_start|>", END])
    core.add_tokens([AddedToken(word, normalized=False) for word in (*_TAGS, *script)])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=template("qwen3"))


@torch.no_grad()
def save_scripted_model(folder, script, tokenizer, seed=0, stalls=False):
    assert len(script) <= _HEAD
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=_WIDTH,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        head_dim=_HEAD,
        max_position_embeddings=16384,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7},
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    _confine_the_random_part(model)
    _find_the_cue(model, tokenizer.convert_tokens_to_ids(list(script)))
    _follow_the_replies(model, script, tokenizer, stalls)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _twins(script, cue, place):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((text, _),) = as_bytes.pre_tokenize_str(script[cue][place])
    return [f"{text}※{cue}.{place}.{twin}" for twin in "ab"]


def _confine_the_random_part(model):
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight[_RANDOM:] = 0
        elif weight.ndim == 2:
            weight[:, _RANDOM:] = 0
    embeddings = model.model.embed_tokens.weight
    embeddings *= _RANDOM**0.5 / embeddings.norm(dim=1, keepdim=True)
    embeddings[:, _ALWAYS] = 1


def _find_the_cue(model, cue_ids):
    attention = model.model.layers[0].self_attn
    query, key, value, out = (getattr(attention, f"{name}_proj").weight for name in "qkvo")
    query[:_HEAD] = key[:_HEAD] = value[:_HEAD] = out[:, :_HEAD] = 0
    slowest = _HEAD // 2 - 1  # the dimension that positions rotate least
    query[slowest, _ALWAYS] = 6
    for rank, token in enumerate(cue_ids):
        model.model.embed_tokens.weight[token, _CUE + rank] = 1
        key[slowest, _CUE + rank] = 6 * (rank + 1)
        value[rank, _CUE + rank] = 1
        out[_FOUND + rank, rank] = 0.5


def _follow_the_replies(model, script, tokenizer, stalls):
    embeddings, logits = model.model.embed_tokens.weight, model.lm_head.weight
    dimensions = iter(range(_PIECE, _WIDTH))
    for rank, (cue, reply) in enumerate(script.items()):
        pieces = [tokenizer.convert_tokens_to_ids(_twins(script, cue, place)) for place in range(len(reply))]
        logits[pieces[0], _FOUND + rank] = _CERTAIN
        logits[pieces[0], _IN_REPLY] = -_CERTAIN
        for text, ids, following in zip(reply, pieces, [*pieces[1:], tokenizer.eos_token_id], strict=True):
            own = next(dimensions)
            embeddings[ids, own] = embeddings[ids, _IN_REPLY] = 1
            logits[ids if stalls and text == PAUSE else following, own] += _CERTAIN

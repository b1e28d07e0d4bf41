"""Small real tokenizers of several kinds, under real chat templates, with no network."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast

from areal_bus.config.load import default_config
from areal_bus.data.dataset import DataSet
from areal_bus.rollout.chat import Chat

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = ["user\n\nWhat is the sum?\n\nassistant\n\nIt is the end of the start, <|> and <>."] * 2
_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s'{}]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[gMASK\]|〈\|EOS\|〉"
    r"|</?(?:think|tool_call|tool_response|assistant|sop|\w+_of_\w+)>"
)
_UNFLAGGED = re.compile(
    r"think>|tool_(call|response)>|\uff5c(User|Assistant|tool)"
)  # as in Qwen and DeepSeek


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def _core(kind):
    """As JSON. `bytes` is like GPT-2's, `pieces` like Llama 2's, and `unigram` like T5's."""
    if kind == "bytes":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        alphabet = ["▁", "\n", *map(chr, range(33, 127))]
        pieces = [(piece, -1.0) for piece in ("<unk>", "<|im_end|>", "▁the", *alphabet)]
        core = Tokenizer(models.BPE() if kind == "pieces" else models.Unigram(pieces, 0))
        core.normalizer = normalizers.NFKC()
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    if kind != "unigram":
        trainer = trainers.BpeTrainer(
            vocab_size=len(alphabet) + 30, initial_alphabet=alphabet, show_progress=False
        )
        core.train_from_iterator(_CORPUS, trainer)
    return core.to_str()


@cache
def _default_config():
    return default_config([])


class ChatModel:
    """A model's folder without weights. Its added tokens are those that its template writes, and `tokens`."""

    def __init__(self, folder, source=CHATML, kind="bytes", tokens=(), adds_start=False, stops=()):
        core = Tokenizer.from_str(_core(kind))
        written = _TOKEN.findall(source or CHATML) + ["<|user|>", "<|tool|>"] * ("'<|' + " in (source or ""))
        core.add_tokens(
            [
                AddedToken(token, special=not _UNFLAGGED.search(token), normalized=False)
                for token in dict.fromkeys(["<s>", "</s>", "<pad>", *written])
            ]
            + list(tokens)
        )
        if adds_start:
            start = ("<s>", core.token_to_id("<s>"))
            core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[start])
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=source
        )
        self.tokenizer.save_pretrained(folder)
        stop_ids = [core.token_to_id(token) for token in stops]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
        self.folder, self._chats = folder, {}

    def chat(self, **settings):
        key = json.dumps(settings)
        if key not in self._chats:
            self._chats[key] = Chat(self.folder, self.config(**settings).data)
        return self._chats[key]

    def config(self, **settings):
        config = _default_config()
        return config.model_copy(update={"data": config.data.model_copy(update=settings)})

    def task(self, prompt, columns=None, **settings):
        """Through a file, as a user's row goes."""
        file = self.folder / "rows.jsonl"
        file.write_text(json.dumps({"prompt": prompt, "answer": "1", **(columns or {})}))
        return DataSet(str(file), self.config(**settings))[0]

    async def prompt(self, prompt, columns=None, **settings):
        return await self.chat(**settings).prompt(self.task(prompt, columns, **settings))

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def added(self, ids):
        """The added tokens among these, by name."""
        names = self.tokenizer.added_tokens_decoder
        return [names[token].content for token in ids if token in names]

    def rendered(self, messages, **options):
        options = {"add_generation_prompt": True, **options}
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}

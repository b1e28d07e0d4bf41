"""Running a sequence classifier. Only a grader's process imports this, because it needs torch."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from areal_bus.config.judge import ClassifierConfig
from areal_bus.errors import UserError, describe
from areal_bus.models import source
from areal_bus.models.optional_kernels import use_references_on_the_cpu
from areal_bus.models.reward_models import find_classifier, label_index

_NO_LIMIT = 1 << 31


class Classified(NamedTuple):
    score: float
    tokens: int  # before any cut
    was_cut: bool


class Classifier:
    def __init__(self, settings: ClassifierConfig) -> None:
        folder = find_classifier(settings)
        self._settings, self._label = settings, label_index(settings, folder)
        device = _claim(settings.device)
        self._tokenizer, model = _load(folder, settings)
        self._model = model.to(device).eval()
        self._tokenizer.truncation_side = "left" if settings.too_long == "keep_end" else "right"
        holds = min(self._tokenizer.model_max_length, _positions(model, folder))
        if (settings.max_tokens or 0) > holds:
            raise UserError(f"reward.classifier.max_tokens is more than the {holds} that the model holds.")
        self._limit = settings.max_tokens or holds
        added = self._tokenizer.added_tokens_decoder.values()
        special = [re.escape(token.content) for token in added if token.special and len(token.content) > 1]
        self._special_token = re.compile(f"(?={'|'.join(special) or '(?!)'})(.)", re.DOTALL)

    def classify(self, messages: list[dict[str, Any]], response: str) -> Classified:
        # A zero-width space keeps the model's text from ending its turn, or starting another.
        response = self._special_token.sub("\\1\u200b", response)
        texts, is_templated = self._texts(messages, response)
        options = {"add_special_tokens": not is_templated, "return_tensors": "pt", "verbose": False}
        inputs = self._tokenizer(*texts, **options)
        tokens = inputs["input_ids"].shape[1]
        if tokens > self._limit and self._settings.too_long == "error":
            raise UserError(
                f"the classifier's input has {tokens} tokens, over its limit of {self._limit}. Lower "
                "rollout.max_new_tokens, or set reward.classifier.too_long to keep_start or keep_end."
            )
        if tokens > self._limit:
            inputs = self._tokenizer(*texts, truncation=True, max_length=self._limit, **options)
        if not tokens:
            raise UserError("the classifier has no token to read, because the response is empty.")
        with torch.inference_mode():
            logits = self._model(**inputs.to(self._model.device)).logits[0].float()
        return Classified(self._score(logits), tokens, tokens > self._limit)

    def _texts(self, messages: list[dict[str, Any]], response: str) -> tuple[list[Any], bool]:
        """The tokenizer's arguments, and whether a chat template has added the special tokens."""
        if not messages:
            return [[response]], False
        if self._tokenizer.chat_template:
            chat = [*messages, {"role": "assistant", "content": response}]
            return [[self._tokenizer.apply_chat_template(chat, tokenize=False)]], True
        return [["\n\n".join(message["content"] for message in messages)], [response]], False

    def _score(self, logits: torch.Tensor) -> float:
        kind = self._model.config.problem_type
        if self._label is None or (kind == "regression" and len(logits) > 1):
            return logits[self._label or 0].item()
        are_independent = len(logits) == 1 or kind == "multi_label_classification"
        return (logits.sigmoid() if are_independent else logits.softmax(0))[self._label].item()


def _claim(device: str) -> str:
    """A reward worker is shown no GPU, so this one is named before CUDA starts."""
    if device == "cpu":
        return device
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ["CUDA_VISIBLE_DEVICES"] = device.removeprefix("cuda:")
    if not torch.cuda.is_available():
        raise UserError(f"reward.classifier.device is {device}, but {os.uname().nodename} shows no such GPU.")
    return "cuda"


def _load(folder: Path, settings: ClassifierConfig) -> tuple[Any, Any]:
    transformers.logging.disable_progress_bar()
    name = f"reward.classifier.model {settings.model}"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=settings.dtype, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # a bad config or checkpoint raises errors of every kind
        raise UserError(f"{name}: transformers cannot load it: {describe(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{name}: its weights lack {missing[0]}, which transformers would make up. "
            "Use a trained sequence classifier."
        )
    use_references_on_the_cpu(model)
    return tokenizer, model


def _positions(model: Any, folder: Path) -> int:
    """RoBERTa's positions start after its padding id, so it holds fewer tokens than its config says."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return (source.context_limit(folder) or _NO_LIMIT) - (0 if padding is None else int(padding) + 1)

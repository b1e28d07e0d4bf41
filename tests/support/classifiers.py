"""Tiny random sequence classifiers."""

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.support.models import SHAPE, make_tokenizer


def make_classifier(folder, kind="llama", has_template=True, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SHAPE | settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if has_template else None
    tokenizer.save_pretrained(folder)
    return folder

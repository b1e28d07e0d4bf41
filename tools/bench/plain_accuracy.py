#!/usr/bin/env python3
"""Sampled accuracy of models on the quickstart's held-out tasks, by plain transformers and its own grading.

usage: plain_accuracy.py MODEL...
"""

import re
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from areal_bus.data.sources.builtin import word_problems


def accuracy(name: str) -> float:
    rows = list(word_problems("test"))
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    ids = model.generate(**inputs, max_new_tokens=48, do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
    answers = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    last_numbers = [re.findall(r"\d+(?:\.\d+)?", answer.replace(",", ""))[-1:] for answer in answers]
    return sum(found == [row["answer"]] for found, row in zip(last_numbers, rows, strict=True)) / len(rows)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(f"{accuracy(argument):.3f}  {argument}", flush=True)

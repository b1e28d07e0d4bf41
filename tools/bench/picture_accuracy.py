#!/usr/bin/env python3
"""Greedy accuracy of models on held-out pictures of `builtin:pictures`, by plain transformers.

Each model is also scored with the pictures shuffled among the tasks, and with a blank one. Both should
leave it no better than chance, which is one in six.

usage: picture_accuracy.py [--pictures N] MODEL...
"""

import argparse
import io
import random
import re

import PIL.Image
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from areal_bus.data.pictures import QUESTION, SIDE, SIZES, pictures

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
NUMBERS = {word: str(number) for number, word in enumerate(WORDS)}


def report(name: str, count: int) -> str:
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)

    def number_named(picture: PIL.Image.Image) -> str | None:
        """The first that the answer has, in any wording."""
        inputs = processor(text=prompt, images=[picture], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        words = re.findall(r"\w+", processor.decode(ids, skip_special_tokens=True).lower())
        return next((NUMBERS.get(word, word) for word in words if word.isdigit() or word in NUMBERS), None)

    rows = list(pictures("test", count))
    named = [number_named(PIL.Image.open(io.BytesIO(row["image"]["bytes"]))) for row in rows]
    blank = number_named(PIL.Image.new("RGB", (SIDE, SIDE), "white"))
    # All tasks have the same words, so the answer to another's picture is that task's answer.
    shuffled = random.Random(0).sample(named, count)
    answers = {"own picture": named, "shuffled": shuffled, "blank": [blank] * count}
    right = {
        shown: sum(number == row["answer"] for number, row in zip(numbers, rows, strict=True))
        for shown, numbers in answers.items()
    }
    figures = [f"{shown} {total / count:.3f}" for shown, total in right.items()]
    return f"{', '.join(figures)}, no number named {named.count(None) / count:.3f}  {name}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pictures", type=int, default=SIZES["test"], help="more than the run's are new ones"
    )
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    for model in arguments.models:
        print(report(model, arguments.pictures), flush=True)

#!/usr/bin/env python3
"""Greedy accuracy of models on held-out pictures of `builtin:pictures`, by plain transformers.

Each model is also asked with the next task's picture, whose reference differs, and with a blank one. A model
that reads the picture gets nearly none of the first right, and a quarter of the second.

usage: picture_accuracy.py [--pictures N] MODEL...
"""

import argparse
import io
import re

import PIL.Image
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from areal_bus.data.pictures import COLORS, QUESTION, SIZES, pictures


def report(name: str, count: int) -> str:
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)

    def color_named(picture: PIL.Image.Image) -> str | None:
        """The first that the answer has, in any wording."""
        inputs = processor(text=prompt, images=[picture], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        found = re.search("|".join(COLORS), processor.decode(ids, skip_special_tokens=True).lower())
        return found[0] if found else None

    rows = list(pictures("test", count))
    named = [color_named(PIL.Image.open(io.BytesIO(row["image"]["bytes"]))) for row in rows]
    blank = color_named(PIL.Image.new("RGB", (256, 256), "white"))
    # All tasks have the same words, so the answer to another's picture is that task's answer.
    answers = {"own picture": named, "next task's": [*named[1:], named[0]], "blank": [blank] * count}
    right = {
        shown: sum(color == row["answer"] for color, row in zip(colors, rows, strict=True))
        for shown, colors in answers.items()
    }
    figures = [f"{shown} {total / count:.3f}" for shown, total in right.items()]
    return f"{', '.join(figures)}, no color named {named.count(None) / count:.3f}  {name}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pictures", type=int, default=SIZES["test"], help="more than the run's are new ones"
    )
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    for model in arguments.models:
        print(report(model, arguments.pictures), flush=True)

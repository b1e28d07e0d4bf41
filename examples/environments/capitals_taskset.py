"""A taskset of verifiers, which knows nothing of areal-bus: write a word in capitals."""

from difflib import SequenceMatcher
from typing import Literal

import verifiers.v1 as vf

__all__ = ["Capitals"]

WORDS = {
    "train": ["river", "garden", "pencil", "window", "cloud", "basket", "orange", "silver"],
    "test": ["candle", "forest"],
}


class Word(vf.TaskData):
    word: str


class Capitalise(vf.Task[Word]):
    @vf.reward(weight=1.0)
    async def likeness(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply, self.data.word.upper()).ratio()


class Settings(vf.TasksetConfig):
    split: Literal["train", "test"] = "train"


class Capitals(vf.Taskset[Capitalise, Settings]):
    def load(self):
        for word in WORDS[self.config.split]:
            prompt = f'Write "{word}" in capital letters, and nothing else.'
            yield Capitalise(Word(prompt=prompt, word=word), self.config.task)

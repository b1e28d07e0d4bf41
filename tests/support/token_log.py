"""Every token that a run's torch engines sample, to find out afterwards which of them were trained on."""

import json
import os
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

from areal_bus.records import NOT_SAMPLED, group_name
from areal_bus.system.devices import BORROWS_A_DEVICE


class Token(NamedTuple):
    time: float
    pid: int
    group: str
    path: int  # a hash of its id and all that came before it
    is_continued: bool  # its turn was begun by another engine
    is_away: bool  # from its group's owner
    is_lent: bool  # sampled by a borrower

    @property
    def identity(self):
        return self.group, self.path


def log_tokens(home):
    """For `prepare`. A step's tokens are in the file before the next step starts, so SIGKILL loses none."""
    from areal_bus.engines import torch_engine
    from areal_bus.rollout.moving.calls import Call
    from areal_bus.rollout.moving.guests import Guests

    sample, follow, host = torch_engine.sample, Call._follow, Guests._sample
    (folder := Path(home) / "tokens").mkdir(exist_ok=True)
    file_of = cache(lambda pid: (folder / str(pid)).open("ab", buffering=0))

    def follow_and_label(self, own):
        own.label = self.group, bool(self.length), hasattr(self, "is_away"), BORROWS_A_DEVICE in os.environ
        follow(self, own)

    def label_and_host(self, turn, *arguments):
        turn.call.is_away = True
        return host(self, turn, *arguments)

    def sample_and_log(logits, generations, version):
        sample(logits, generations, version)
        now, pid, tokens = time.monotonic(), os.getpid(), []
        for generation in generations:
            if label := getattr(generation.completion, "label", None):  # the start-up check has none
                tokens.append(Token(now, pid, label[0], hash(tuple(generation.ids)), *label[1:]))
        file_of(pid).write(json.dumps(tokens).encode() + b"\n")

    torch_engine.sample, Call._follow, Guests._sample = sample_and_log, follow_and_label, label_and_host


def never_stop():
    """Every answer runs to its limit on tokens."""
    from areal_bus.rollout.chat import Chat

    Chat.stop_ids_for = lambda *_: frozenset()


def sampled_tokens(run):
    """In the order of time. It may be called while the run goes on."""
    lines = (line for file in run.home.glob("tokens/*") for line in file.read_text().split("\n")[:-1])
    return sorted(Token(*token) for line in lines for token in json.loads(line))


def kept_and_lost(run):
    """The sampled tokens that are in trained groups, and the others. Of equal ones, the later is kept."""
    trained = Counter(
        (group_name(row["lease"]), hash(tuple(path["ids"][: place + 1])))
        for row in run.rollouts()
        if row["fate"] == "trained"
        for path in row["sequences"]
        for place, version in enumerate(path["versions"])
        if version != NOT_SAMPLED
    )
    kept, lost = [], []
    for token in reversed(sampled_tokens(run)):
        (kept if trained[token.identity] > 0 else lost).append(token)
        trained[token.identity] -= 1
    return kept[::-1], lost[::-1]


def share_lost(kept, lost, pid):
    """Of the tokens that a process had sampled for groups that were unfinished when it ended."""
    ended = max(token.time for token in (*kept, *lost) if token.pid == pid)
    unfinished = {token.group for token in (*kept, *lost) if token.time >= ended}
    saved, gone = (
        sum(token.pid == pid and token.group in unfinished for token in tokens) for tokens in (kept, lost)
    )
    return gone / (saved + gone)

"""What a generator asks of the teacher, between finishing a group and delivering it."""

from uuid import uuid4

import numpy as np

from areal_bus.bus.link import Link
from areal_bus.config.teacher import TEACHER_LOGPROBS
from areal_bus.events import Generate, GroupDone, ScoreTokens, TokenScores
from areal_bus.records import FLOAT32, Answer, Fate

_NO_SUCH_ID = "it has an id from the padding of the student's embedding, which the teacher cannot score"


async def with_teacher_logprobs(link: Link, work: Generate, done: GroupDone) -> GroupDone:
    """Waits for: a teacher, if the run has one and the group will be trained on."""
    if not link.config.teacher.model or work.evaluation or done.discarded:
        return done
    wanted = [_without_texts(answer) for answer in done.group.answers if answer.trainable]
    # A ledger that was rebuilt may give a lease out again, while a teacher still scores its former answers.
    key = f"{work.lease}/{uuid4().hex}"
    request = ScoreTokens(key=key, group=done.group.model_copy(update={"answers": wanted}))
    with link.meter.doing("awaiting_teacher"):
        scores = await link.request(request)
    assert isinstance(scores, TokenScores)
    if scores.error:
        return done.model_copy(update={"discarded": "killed_workers"})
    found = iter(scores.raw_logprobs)
    answers = [_scored(answer, next(found)) if answer.trainable else answer for answer in done.group.answers]
    group = done.group.model_copy(update={"answers": answers})
    discarded: Fate | None = None if any(answer.trainable for answer in answers) else "grading_failed"
    return GroupDone(key=done.key, group=group, discarded=discarded)


def _without_texts(answer: Answer) -> Answer:
    return answer.model_copy(update={"logged": {}, "parts": {}, "raw_arrays": {}, "raw_routes": b""})


def _scored(answer: Answer, raw_logprobs: bytes | None) -> Answer:
    if raw_logprobs is None:
        return answer.model_copy(update={"reward": None, "error": _NO_SUCH_ID})
    return answer.with_array(TEACHER_LOGPROBS, np.frombuffer(raw_logprobs, FLOAT32).tolist())

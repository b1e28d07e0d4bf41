"""From episodes to their graded answers."""

import traceback
from functools import partial
from typing import Any

from jinja2 import TemplateError

from areal_bus.events import Mark, Score
from areal_bus.records import Answer
from areal_bus.rewards.groups import finish_group
from areal_bus.rewards.marks import BadResult, mark_of
from areal_bus.rollout.calls import CallRefused, ContextOverflow
from areal_bus.rollout.episode import Episode, RolloutServices
from areal_bus.rollout.grading import AnswerFailed, Requests
from areal_bus.rollout.notices import warn_once
from areal_bus.rollout.stuck.watch import WorkflowFailed


async def run_episode(episode: Episode, mask_if_truncated: bool) -> Answer:
    """A failure in grading, in the chat template or in a user's workflow costs this answer and no more."""
    mark, error, sampler = Mark(score=None), None, episode._sampler
    try:
        play = partial(_play, episode)
        result = await (sampler.watch.run_in_own_task(play) if sampler.watch else play())
        if not sampler.tree.has_sampled:
            cause = sampler.overflow or episode._conversation.refusal
            ended = "the workflow ended before the model had generated anything"
            raise AnswerFailed(f"{ended}. Its last request was refused: {cause}" if cause else ended)
        mark = result
    except WorkflowFailed as failure:
        error = f"{failure.stack}{failure}"
    except (AnswerFailed, TemplateError) as failure:
        error = str(failure)
    except Exception as failure:
        if not episode._services.config.rollout.runs_users_code and not isinstance(failure, CallRefused):
            raise
        error = traceback.format_exc()[-4000:]
    finally:
        episode._close()
    if sampler.engine_failure:
        raise sampler.engine_failure
    reward = None if mask_if_truncated and sampler.truncated else mark.score
    answer = sampler.tree.answer(reward, sampler.truncated, error)
    if episode._graded:
        answer = _with_findings(answer, episode._graded[1])
    own = {
        "logged": answer.logged | {f"workflow/{name}": value for name, value in mark.logged.items()},
        "accuracy": answer.accuracy if mark.accuracy is None else mark.accuracy,
        "ungraded": episode._task.ungraded and not reward,  # unless the workflow gave a reward of its own
    }
    return answer.model_copy(update=own)


async def _play(episode: Episode) -> Mark:
    sampler = episode._sampler
    try:
        result: Any = await episode._services.workflow(episode)
    except AnswerFailed:
        raise
    except Exception as error:
        if sampler.engine_failure or not (sampler.overflow and sampler.tree.has_sampled):
            raise
        # Few agents survive being told that the context is full. That is a truncated answer, not a crash.
        if not isinstance(error, ContextOverflow):  # it may be the client's word for that, or a bug
            warn_once("workflow failed after an overflow, so its last reply is graded", type(error).__name__)
        result = await episode.grade(sampler.latest_text)
    finally:
        if sampler.engine_failure:  # whatever the workflow made of it, it is not the workflow's failure
            raise sampler.engine_failure
    try:
        return mark_of(result, {}, may_abstain=False)
    except BadResult as error:
        raise TypeError(f"the workflow {error}") from None


async def grade_together(
    services: RolloutServices, name: str, episodes: list[Episode], answers: list[Answer]
) -> list[Answer]:
    """Call any rewards that take a whole group, which `grade` has left out under `single_turn`."""
    graded = {n: episode._graded for n, episode in enumerate(episodes) if episode._graded}
    if all(score.marks is None for _, score in graded.values()):
        return answers
    requests, scores = zip(*graded.values(), strict=True)
    ask = Requests(name, services.request, services.meter).ask
    finished = await finish_group(services.config.reward, name, requests, scores, ask)
    answers = list(answers)
    for n, first, last in zip(graded, scores, finished, strict=True):
        if first.marks is not None and answers[n].ids.size:
            answers[n] = _with_findings(answers[n], last, "reward", "error")
    return answers


def _with_findings(answer: Answer, score: Score, *more: str) -> Answer:
    return answer.model_copy(update=score.model_dump(include={"parts", "accuracy", "logged", *more}))

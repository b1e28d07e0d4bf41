"""Noticing that a run is getting nothing to train on."""

from collections import Counter

from areal_bus.records import Fate, Group

_FIRST_TRIES = 16  # groups, after which a reward that has never worked is taken to be broken
_ADVICE: dict[Fate, str] = {
    "response_too_long": "Raise rollout.max_new_tokens.",
    "prompt_too_long": "Raise rollout.max_prompt_tokens.",
    "masked": "Every answer was cut off. Raise rollout.max_new_tokens, or change reward.truncated.",
    "no_signal": "The tasks are too easy or too hard for the model. Change them, or algorithm.refill.",
    "killed_workers": "A generator's log has the reason why it died.",
    "prompt_refused": "A generator's log has the chat template's reason.",
}


class ConsecutiveDrops:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._fates: Counter[Fate] = Counter()
        self._ever_graded = False

    def note(self, group: Group, discarded: Fate | None) -> str | None:
        """The reason to end the run, once too many groups in a row have been dropped."""
        self._ever_graded |= discarded in (None, "no_signal")
        if not discarded:
            self._fates.clear()
            return None
        self._fates[discarded] += 1
        never_works = not self._ever_graded and self._fates["grading_failed"] >= _FIRST_TRIES
        if self._fates.total() < self._limit and not never_works:
            return None
        counts = ", ".join(f"{count} {fate}" for fate, count in self._fates.most_common())
        error = next((answer.error for answer in group.answers if answer.error), None)
        detail = f"The last error was:\n{error}" if error else _ADVICE.get(discarded, "")
        return f"{self._fates.total()} groups in a row could not be trained on ({counts}). {detail}"

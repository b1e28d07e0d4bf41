"""Noticing that a run is getting nothing to train on."""

from collections import Counter

from areal_bus.records import Fate, Group

_ADVICE: dict[Fate, str] = {
    "prompt_too_long": "Raise rollout.max_prompt_tokens.",
    "killed_workers": "A generator's log has the reason why it died.",
    "prompt_refused": "A generator's log has the chat template's reason.",
}


class DropStreak:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._fates: Counter[Fate] = Counter()

    def note(self, group: Group, discarded: Fate | None) -> str | None:
        """The reason to end the run, once too many groups in a row have been dropped."""
        if not discarded:
            self._fates.clear()
            return None
        self._fates[discarded] += 1
        if self._fates.total() < self._limit:
            return None
        counts = ", ".join(f"{count} {fate}" for fate, count in self._fates.most_common())
        error = next((answer.error for answer in group.answers if answer.error), None)
        detail = f"The last error was:\n{error}" if error else _ADVICE.get(discarded, "")
        return f"{self._limit} groups in a row could not be trained on ({counts}). {detail}"

"""Recognising a task's own prompt in a request, so that it gets the ids that `generate` would give it."""

from contextlib import suppress

from areal_bus.data.prompts import Messages, Prompt, Tools, split_prefill
from areal_bus.rollout.calls import CallRefused, ChatRequest
from areal_bus.rollout.requests.chats import from_workflow


class TaskPrompt:
    """Requests come tidied: with tools wrapped, ids filled in, and keys that no API knows left out."""

    def __init__(self, prompt_json: str) -> None:
        self.prompt = Prompt.from_json(prompt_json)
        self._messages, _ = split_prefill(self.prompt.messages)
        self._tidied = ChatRequest(self._messages, self.prompt.tools or [])
        with suppress(CallRefused):  # then no request can repeat it
            self._tidied = from_workflow(self._tidied)

    def messages(self, sent: Messages) -> Messages:
        """With the task's own in place of the first ones, if those repeat them."""
        count = len(self._messages)
        return self._messages + sent[count:] if sent[:count] == self._tidied.messages else sent

    def tools(self, sent: Tools) -> Tools:
        count = len(self._tidied.tools)
        return (self.prompt.tools or []) + sent[count:] if sent[:count] == self._tidied.tools else sent

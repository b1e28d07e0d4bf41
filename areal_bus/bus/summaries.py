"""What the tap is told about an event: its small fields, and counts in place of tokens."""

import json
import time

from areal_bus import events
from areal_bus.images import labelled
from areal_bus.records import Answer, Group

_LONGEST_FIELD = 120
_LONGEST_TEXT = 4000  # ZeroMQ holds a thousand summaries for a tap that has stopped reading
_MOST_TOKENS = 1 << 16  # of a group's episodes, for the same reason
_BULKY = {"response", "columns_json", "config_json", "prompt", "output"}
_IF_ANY = {"away", "continues"}


def summarise(number: int, event: events.Event, source: str, target: str) -> events.Summary:
    fields: dict[str, str | int | float | bool | None] = {}
    for name, value in event:
        if isinstance(value, list):
            fields[name] = len(value)
        elif isinstance(value, bytes) and isinstance(event, events.ImageFile | events.KeepImage):
            fields["bytes"] = len(value)
        elif isinstance(value, int | float):
            fields[name] = value
        elif isinstance(value, str) and name not in _BULKY:
            fields[name] = value[:_LONGEST_FIELD]
    groups, text, episodes = [], None, None
    match event:
        case events.Generate() if source == "controller":
            fields["row"] = event.task.row
            fields = {name: value for name, value in fields.items() if value or name not in _IF_ANY}
            groups, text = [event.lease], labelled(_prompt(event.task.prompt_json))
        case events.Grade() | events.Score():
            fields = {name: value for name, value in fields.items() if value is not False}
            groups = [event.key.rsplit("/", 3)[0]]
            if target == "controller":  # it crosses the bus twice
                text = event.response if isinstance(event, events.Grade) else event.output
        case events.ScoreTokens() | events.TokenScores():
            groups = [event.key.rpartition("/")[0]]
            if isinstance(event, events.ScoreTokens):
                fields["tokens"] = sum(answer.ids.size for answer in event.group.answers)
        case events.GroupDone():
            graded = (answer for answer in event.group.answers if not answer.ungraded)
            rewards = [answer.reward for answer in graded if answer.reward is not None]
            fields["answers"] = len(event.group.answers)
            fields["tokens"] = sum(answer.ids.size for answer in event.group.answers)
            fields["reward"] = sum(rewards) / len(rewards) if rewards else None
            groups = [event.key]
            if any(map(has_several_turns, answers := event.group.answers)):
                fields["paths"] = sum(1 + len(answer.branches) for answer in answers)
                episodes = _first_answers(event.group)
                if left_out := len(answers) - len(episodes.answers if episodes else ()):
                    text = f"[{left_out} of {len(answers)} answers are left out, for their length]"
        case events.SaveTokens():
            fields |= {"pieces": len(event.pieces), "bytes": sum(map(len, event.pieces.values()))}
        case events.ReadTokens():
            groups = [event.group]
        case events.SavedTokens():
            fields = {"key": event.key, "bytes": len(event.data), "size": event.size}
        case events.Move() | events.HostLost():
            groups = [event.lease]
        case events.SampleTurn() | events.Sampled():
            data = event.so_far if isinstance(event, events.SampleTurn) else event.tokens
            groups = [event.key.rsplit("/", 2)[0]]
            fields = {"key": event.key, "bytes": None if data is None else len(data)}
        case events.Revoke():
            groups = event.leases
        case events.BatchReady():
            fields["dropped"] = " ".join(event.overdue) or None
            groups = event.leases + event.overdue
        case events.StepDone():
            fields |= event.metrics
    return events.Summary(
        number=number,
        time=time.time(),
        event=type(event).__name__,
        source=source,
        target=target,
        fields=fields,
        groups=groups,
        text=text and abridged(text),
        group=episodes,
    )


def has_several_turns(answer: Answer) -> bool:
    return bool(answer.branches) or answer.sampled_versions.size < answer.ids.size


def _first_answers(group: Group) -> Group | None:
    """As many as the tap has room for, with nothing bulky but their tokens."""
    answers, tokens = [], 0
    for answer in group.answers:
        tokens += answer.ids.size + (group.prompt_of(answer).size if answer.raw_prompt_ids else 0)
        if group.prompt_ids.size + tokens > _MOST_TOKENS:
            break
        error = answer.error and abridged(answer.error)
        light: dict[str, object] = {"raw_arrays": {}, "raw_routes": b"", "logged": {}, "error": error}
        answers.append(answer.model_copy(update=light))
    return group.model_copy(update={"answers": answers}) if answers else None


def _prompt(prompt_json: str) -> str:
    prompt = json.loads(prompt_json)
    if isinstance(prompt, dict):
        prompt = prompt["content"]
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message.get('content') or ''}" for message in prompt)


def abridged(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"

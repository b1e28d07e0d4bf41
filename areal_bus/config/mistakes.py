"""Saying what is wrong with a config."""

import difflib

from pydantic_core import ErrorDetails

from areal_bus.config.names import SECTIONS, setting_names


def explain(errors: list[ErrorDetails]) -> str:
    # A misspelt key often causes a missing one too, and is the better clue.
    error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    parts = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        value = error["input"]
        while isinstance(value, dict) and value:
            inner, value = next(iter(value.items()))
            parts.append(str(inner))
        unknown = ".".join(parts)
        if parts[-1] == "include":
            return "include is no setting. It belongs at the top level of a config file."
        if unknown in setting_names():  # written with a dot in a file, as it would be on the command line
            section, _, key = unknown.partition(".")
            return f'unknown setting "{unknown}". In a config, write it as {section}: {{{key}: VALUE}}.'
        return f'unknown setting "{unknown}". Did you mean "{nearest(unknown)}"?'
    if not parts or (len(parts) == 1 and parts[0] in SECTIONS and error["type"] == "value_error"):
        return error["msg"].removeprefix("Value error, ") + "."
    depth = 1 + sum(".".join(parts[:end]) in SECTIONS for end in range(1, len(parts) + 1))
    key = ".".join(parts[:depth])
    if error["type"] == "missing" and len(parts) <= 2:
        return f"{'data.train' if key == 'data' else key} is not set."
    if error["type"] == "model_type":
        return f"{key} is a section of settings, not {error['input']!r}."
    # A setting with several forms has one error for each.
    expectations = [
        other["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
        for other in errors
        if other["loc"][: max(depth, 2)] == error["loc"][: max(depth, 2)]
    ]
    return f"{key} is {error['input']!r}, but {', or '.join(dict.fromkeys(expectations))}."


def nearest(unknown: str) -> str:
    def similarity(name: str) -> float:
        whole = difflib.SequenceMatcher(None, unknown.lower(), name).ratio()
        last = difflib.SequenceMatcher(None, unknown.lower().split(".")[-1], name.split(".")[-1]).ratio()
        return whole + last

    return max(setting_names(), key=similarity)

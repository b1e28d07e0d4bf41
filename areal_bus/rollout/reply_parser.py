"""From the model's text to a message with reasoning and tool calls, by transformers' parser."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from areal_bus.data.prompts import Tools, tool_name
from areal_bus.rollout.calls import Message
from areal_bus.rollout.reply_formats import END, Calls, Reasoning, not_content, response_template

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_DEEPEST = 48  # levels within a call's arguments. The endpoint must take them back within a request.
_JSON_NAMES = {"true": True, "false": False, "null": None}


class ReplyParser:
    def __init__(
        self, reasoning: Reasoning | None, calls: Calls | None, own: dict[str, Any] | None = None
    ) -> None:
        """`own` is a tokenizer's response template, which takes the place of `calls`."""
        from transformers.utils.chat_parsing import parse_response
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.reasoning, self._parse = reasoning, parse_response
        self._own = load_response_template(own) if own else None
        self._with_calls = load_response_template(response_template(reasoning, calls))
        self._without_calls = load_response_template(response_template(reasoning, None))
        self._around_calls, self._around_text = not_content(reasoning, calls), not_content(reasoning, None)
        self._arguments_are_text = bool(calls and calls.field.get("content") == "xml-inline")

    def in_reasoning(self, prompt: str) -> bool:
        return bool(self.reasoning and prompt.rstrip().endswith(self.reasoning.opening))

    def parse(self, prompt: str, text: str, end: str, tools: Tools) -> Message:
        """`text` follows `prompt`, and `end` is its stop token. If a call is broken, all stay text."""
        whole = (self.reasoning.opening if self.reasoning and self.in_reasoning(prompt) else "") + text + END
        with suppress(Exception):  # the model may write anything
            if self._own:
                parsed = self._parse(text + end, self._own, prefix=prompt, tools=tools)
                parsed["content"] = (parsed.get("content") or "").removesuffix(end)
                if not parsed.get("tool_calls") or (tools and end):
                    return self._message(parsed, tools)
            elif tools:
                typed = tools if self._arguments_are_text else None
                parsed = self._parse(whole, self._with_calls, prefix="", tools=typed)
                if parsed.get("tool_calls"):
                    return self._message(_without(self._around_calls, parsed), tools)
        return self._message(
            _without(self._around_text, self._parse(whole, self._without_calls, prefix="")), []
        )

    def _message(self, parsed: dict[str, Any], tools: Tools) -> Message:
        message: Message = {"role": "assistant", "content": parsed.get("content") or ""}
        reasoning = next((parsed[key] for key in REASONING_KEYS if parsed.get(key)), "")
        if reasoning.strip():
            message["reasoning_content"] = reasoning.strip()
        if functions := _functions(parsed.get("tool_calls") or []):
            if self._arguments_are_text:
                functions = [_with_values(function, tools) for function in functions]
            message["tool_calls"] = [{"type": "function", "function": _checked(one)} for one in functions]
        if functions or reasoning:
            message["content"] = message["content"].strip()
        return message


def _without(pattern: re.Pattern[str], parsed: dict[str, Any]) -> dict[str, Any]:
    return parsed | {"content": pattern.sub("", parsed.get("content", ""))}


def _functions(calls: Any) -> list[dict[str, Any]]:
    """Each has a name and arguments."""
    if isinstance(calls, str):
        return _python_calls(calls)
    if isinstance(calls, list):
        return [function for call in calls for function in _functions(call) or [{}]]
    return [calls.get("function", calls)]


def _checked(function: dict[str, Any]) -> dict[str, Any]:
    """Raises unless every client and template can take it."""
    name, arguments = function["name"], function["arguments"]
    if (
        not (isinstance(name, str) and name.strip() and isinstance(arguments, dict))
        or _depth(arguments) > _DEEPEST
    ):
        raise ValueError("not a call")
    text = json.dumps({"name": name, "arguments": arguments}, allow_nan=False, ensure_ascii=False)
    return dict(json.loads(text.encode()))  # encoding refuses half of a surrogate pair


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list | tuple):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _with_values(function: dict[str, Any], tools: Tools) -> dict[str, Any]:
    """transformers leaves as text an argument that is written as Python, or whose schema names no type."""
    tool = next((tool for tool in tools if tool_name(tool) == function["name"]), {})
    schemas = (tool.get("function", tool).get("parameters") or {}).get("properties") or {}
    arguments = dict(function["arguments"])
    for key, value in arguments.items():
        if isinstance(value, str) and key in schemas and not _takes_text(schemas[key], value):
            with suppress(SyntaxError, ValueError):
                arguments[key] = _value(ast.parse(value.strip(), mode="eval").body)
    return function | {"arguments": arguments}


def _takes_text(schema: Any, text: str) -> bool:
    if not isinstance(schema, dict):
        return True
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    allowed = [*schema.get("enum", ()), schema.get("const")]
    return (
        "string" in schema.get("type", "")
        or text in allowed
        or any(_takes_text(one, text) for one in choices)
    )


def _python_calls(text: str) -> list[dict[str, Any]]:
    """`[f(a=1), g()]`, or one call a line. Nothing is run."""
    functions: list[dict[str, Any]] = []
    for statement in ast.parse(text).body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        functions += map(_python_call, value.elts if isinstance(value, ast.List) else [value])
    return functions


def _python_call(node: ast.expr | None) -> dict[str, Any]:
    start = ""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):  # a hyphen in the tool's name
        start, node = ast.unparse(node.left).replace(" ", "") + "-", node.right
    if not isinstance(node, ast.Call) or node.args or not all(word.arg for word in node.keywords):
        raise ValueError("not a call with named arguments")
    return {
        "name": start + ast.unparse(node.func),
        "arguments": {word.arg: _value(word.value) for word in node.keywords},
    }


def _value(node: ast.expr) -> Any:
    """A Python literal, which may spell true, false and null as JSON does."""
    return ast.literal_eval(_JsonNames().visit(node))


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node

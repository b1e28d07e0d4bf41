"""Requests for JSON output. Constrained sampling would bias every ratio, so the model can only be asked."""

import json
from dataclasses import replace
from typing import Any

from areal_bus.config.rollout import RolloutConfig
from areal_bus.rollout.calls import CallRefused, ChatRequest
from areal_bus.rollout.requests.fields import Fields

_ASKING = "Write your final answer as JSON and nothing else. It must follow this JSON schema:"


def read_output_schema(given: Fields) -> dict[str, Any] | None:
    """`given` is a request's output format, in the form of any of the APIs."""
    kind = given.one_of("type", ("text", "json_object", "json_schema"), default="text")
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    described = given.child("json_schema") if "json_schema" in given.values else given
    description = described.get("description", str)
    return ({"description": description} if description else {}) | (described.data("schema") or {})


def with_schema_shown(request: ChatRequest, config: RolloutConfig) -> ChatRequest:
    if config.json_output == "refuse":
        raise CallRefused(
            "The request asks for JSON output, which this endpoint cannot enforce. Set "
            "rollout.json_output=prompt to show the model the schema instead, or ask for a tool call."
        )
    asking = f"{_ASKING}\n{json.dumps(request.output_schema, ensure_ascii=False)}"
    return replace(request, instructions="\n\n".join(filter(None, [request.instructions, asking])))

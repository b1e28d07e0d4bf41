"""Tasks that the user's workflow object brings: `workflow:tasks[:OPTION=VALUE,...]`."""

import inspect
from collections.abc import Iterator
from typing import Any

from areal_bus import users_code
from areal_bus.data.source_options import name_and_options
from areal_bus.errors import UserError


def rows(text: str, held_out: bool, workflow: str) -> Iterator[dict[str, Any]]:
    name, options = name_and_options("workflow", text)
    owner = users_code.load(workflow, "rollout.workflow") if users_code.is_users(workflow) else None
    if not callable(method := getattr(owner, name, None)):
        raise UserError(
            f'workflow:{text}: rollout.workflow has no method "{name}". Use workflow:tasks, with a workflow '
            "that is an OpenEnv or a Verifiers."
        )
    try:
        inspect.signature(method).bind(held_out, **options)
    except TypeError as error:
        raise UserError(f"workflow:{text}: {name}() {error}.") from None
    yield from method(held_out, **options)

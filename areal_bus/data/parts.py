"""Which columns beside a question may be part of it, and whether a value is text to show or only metadata."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from areal_bus import users_code
from areal_bus.config.schema import Config
from areal_bus.data.backslashes import restored
from areal_bus.data.choice_columns import may_hold_choices
from areal_bus.data.columns import plain_name, structured
from areal_bus.errors import UserError

BEFORE = ("instruction", "context", "passage", "article", "paragraph", "story", "body", "table")
AFTER = ("input",)  # Alpaca's
SYSTEM = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions")
IMAGES = ("image", "images", "image_1", "image_url", "image_path")
MEDIA = (*IMAGES, "audio", "audios", "video", "videos")
_ALL = frozenset(map(plain_name, (*BEFORE, *AFTER, *SYSTEM, *TOOLS, *MEDIA)))
# These names have other uses too, such as a text that the model's answer is compared with.
AMBIGUOUS = _ALL - {"body", *TOOLS}
_BLANKS = ("", "[]", "<noinput>", "none", "null", "nan", "n/a")
_TAG = re.compile(r"[A-Za-z][\w./:#-]*\w", re.ASCII)  # "algebra" or "arXiv:1234.5678"
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg|wav|mp[34]|flac|ogg|avi|mov|webm)\b", re.I)
_LONGEST_NAME = 200  # anything longer is the picture or sound itself


@lru_cache(maxsize=4096)
def may_belong_in_a_prompt(name: str) -> bool:
    return plain_name(name) in _ALL or may_hold_choices(name)


def is_blank(value: Any) -> bool:
    return value.strip().lower() in _BLANKS if isinstance(value, str) else value in (None, [], {})


def is_metadata(value: Any) -> bool:
    """A tag, or a record such as {"source": "web"}. HotpotQA's mapping of titles and sentences is neither."""
    if isinstance(value := structured(value), dict):
        return not all(isinstance(item, list) for item in value.values())
    return isinstance(value, str) and bool(_TAG.fullmatch(value.strip(" \n")))


def is_media(value: Any) -> bool:
    """A picture or sound, or the name of its file. An "image" may also be a container's."""
    if isinstance(value := structured(value), list):
        return any(map(is_media, value))
    if isinstance(value, str):
        return len(value) > _LONGEST_NAME or value.startswith("data:") or bool(_MEDIA_FILE.search(value))
    return isinstance(value, dict | bytes) and bool(value)


def media_items(value: Any) -> list[Any]:
    """Parquet and pandas fill the gaps in a column with nulls and NaN."""
    value = structured(value)
    items = value if isinstance(value, list) else [value]
    return [item for item in items if not (is_blank(item) or item != item or _is_all_null(item))]


def _is_all_null(item: Any) -> bool:
    return isinstance(item, dict) and all(inner is None for inner in item.values())


def as_text(value: Any) -> str:
    """A list of texts is taken to be paragraphs."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "\n\n".join(value)
    if isinstance(value, str):
        return str(restored(value)).strip("\n ")
    return json.dumps(restored(value), ensure_ascii=False, default=str)


def users_columns(config: Config) -> set[str]:
    """The plain names of the ambiguous columns that the user's reward or workflow asks for by name.

    Showing one to the model could give the answer away.
    """
    return names_in_code([*config.reward.weights, config.rollout.workflow]) & AMBIGUOUS


def names_in_code(specs: Iterable[str]) -> set[str]:
    """The plain names of parameters, and of keys that the files look up. They are parsed, and not run."""
    names = set()
    for spec in filter(users_code.is_users, specs):
        with suppress(UserError, OSError, SyntaxError, ValueError):  # reported when the function is loaded
            for node in ast.walk(ast.parse(users_code.source_of(spec))):
                match node:
                    case ast.FunctionDef() | ast.AsyncFunctionDef() if node.name == spec.rpartition(":")[2]:
                        names |= {argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)}
                    case ast.Subscript(slice=ast.Constant(str(name))):
                        names.add(name)
                    case ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant(str(name)), *_]):
                        names.add(name)
    return {plain_name(name) for name in names}

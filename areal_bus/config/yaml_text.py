"""Parsing YAML without YAML 1.1's surprises, and with limits on its size."""

import re
from typing import Any

import yaml

from areal_bus.errors import UserError
from areal_bus.store.text import without_a_fence

MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """YAML that refuses a key given twice, where PyYAML would silently drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f'"{key.value}" is given twice', key.start_mark)
                seen.add(key.value)
                if key.value == "env" and isinstance(value, yaml.MappingNode):
                    for _, setting in value.value:  # stays text: 1.10 is not 1.1, nor is "on" true
                        if isinstance(setting, yaml.ScalarNode):
                            setting.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-6 as text unless it has a decimal point.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _whole_number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 would read a time limit of 24:00:00 in base 60, and an account 0123 in base 8."""
    return node.value if re.search(r":|^0\d", node.value) else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _whole_number)


def parse_yaml(text: str, place: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{place}: longer than the limit of {MAX_CHARACTERS} characters for a config.")
    try:
        _require_within_limits(text, place)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{place}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{place}: not valid YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise UserError(f"{place}: holds {len(documents)} YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


def tidied(text: str) -> str:
    """Undo what pasting and editors add: a Markdown fence, tabs as indentation and no-break spaces."""
    text = re.sub(r"(?m)^([ \t\xa0]*[\w.-]+:)\xa0", r"\1 ", without_a_fence(text))
    if re.search(r"(?m)^ +\S", text):  # if some lines are indented with spaces, a tab's width is unknown
        return text
    return re.sub(r"(?m)^[\t\xa0]+", lambda found: " " * len(found[0]), text)


def _require_within_limits(text: str, place: str) -> None:
    """Count the parser's events before building anything: a few aliases can expand to billions of values."""
    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # until it is closed, an alias to it would be endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise UserError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels.")
        if count > MAX_VALUES:
            raise UserError(f"{place}: holds more than the limit of {MAX_VALUES} values.")

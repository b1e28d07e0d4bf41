"""Parsing YAML without YAML 1.1's surprises, and with limits on its size."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from areal_bus.config.backslashes import keep_latex
from areal_bus.config.names import TEXT_SETTINGS, inside
from areal_bus.errors import UserError
from areal_bus.store.text import without_a_fence

MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

TAG = "tag:yaml.org,2002:"
_VERBATIM = "verbatim"
_DOUBLE_QUOTED = re.compile(r'(?s)"(?:[^"\\]|\\.)*+"')
_BARE_REFERENCE = re.compile(r"\$\{[\w.]+\}")


class Verbatim(str):
    """Text in which no reference is resolved. YAML marks it with the tag `!!str`."""


class _Loader(yaml.SafeLoader):
    """YAML as a program wrote it."""

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        is_tagged_as_text = self.peek_event().tag == f"{TAG}str"  # type: ignore[no-untyped-call]
        node = super().compose_scalar_node(anchor)
        node.tag = _VERBATIM if is_tagged_as_text else node.tag
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse what PyYAML would take in silence: a key given twice, and `{key:value}` as one key."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _mistake("a key must be text. Put a value that starts with { or [ in quotes", key)
            if key.value in seen:
                raise _mistake(f'"{key.value}" is given twice', key)
            seen.add(key.value)
            if node.flow_style and (value.tag, value.value) == (f"{TAG}null", "") and _is_a_pair(key.value):
                advice = "Write {key: value}, with a space after the colon"
                raise _mistake(f'"{key.value}" is read as one key with no value. {advice}', key)
        return node

    def value_of(self, node: yaml.Node, name: str) -> Any:
        """Build the value of the setting or section `name`. An alias gets a copy of its own."""
        if isinstance(node, yaml.MappingNode) and node.tag == f"{TAG}map":
            self.flatten_mapping(node)
            return {_text(key): self.value_of(value, inside(name, key.value)) for key, value in node.value}
        if isinstance(node, yaml.SequenceNode) and node.tag == f"{TAG}seq":
            return [self.value_of(item, name) for item in node.value]
        if isinstance(node, yaml.ScalarNode) and _stays_as_typed(node, name):
            return _text(node)
        return self.construct_object(node, deep=True)


# YAML 1.1 reads 1e-6 as text unless it has a decimal point.
_Loader.add_implicit_resolver(
    f"{TAG}float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


class _TypedLoader(_Loader):
    """YAML as a person typed it, who may have left LaTeX's backslashes single."""

    def scan_flow_scalar(self, style: str) -> Any:
        quoted = _DOUBLE_QUOTED.match(self.buffer, self.pointer)
        if not quoted or (mended := keep_latex(quoted[0])) == quoted[0]:
            return super().scan_flow_scalar(style)
        start = self.get_mark()
        self.forward(len(quoted[0]))
        return yaml.ScalarToken(yaml.safe_load(mended), False, start, start, style)


def _mistake(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _is_a_pair(key: str) -> bool:
    return ":" in key or "=" in key


def _stays_as_typed(node: yaml.ScalarNode, name: str) -> bool:
    kind = node.tag.removeprefix(TAG)
    if kind in ("int", "float"):
        # 1.10 as a name is not 1.1. YAML 1.1 would read 24:00:00 in base 60, and 0123 in base 8.
        is_a_name = name in TEXT_SETTINGS or name == "include"
        return is_a_name or bool(re.search(r":|^[-+]?0[\d_]+$", node.value))
    is_a_variable = name == "cluster.env" and kind in ("bool", "null")
    is_a_word = name in ("rollout.command", "rollout.stop") and kind == "bool"  # as in [agent, --tools, on]
    return is_a_variable or is_a_word or kind in ("str", "timestamp", "value", _VERBATIM)


def _text(node: yaml.ScalarNode) -> str:
    # JSON writes an emoji as two escapes, which PyYAML leaves as two halves.
    text: str = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return Verbatim(text) if node.tag == _VERBATIM else text


def parse_yaml(text: str, place: str, name: str = "", typed: bool = True) -> Any:
    """Parse a whole config, or the value of `name`. `typed` is false for what areal-bus itself saved."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{place}: longer than the limit of {MAX_CHARACTERS} characters for a config.")
    kind = _TypedLoader if typed else _Loader
    try:
        _require_within_limits(yaml.parse(text, kind), place)
        documents = [node for node in yaml.compose_all(text, kind) if node.tag != f"{TAG}null"]
        if len(documents) > 1:
            raise UserError(f"{place}: holds {len(documents)} YAML documents. Remove the --- between them.")
        return kind("").value_of(documents[0], name) if documents else None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{place}{line}: not valid YAML: {error.problem}.{_advice(text, error)}") from None
    except (yaml.YAMLError, ValueError, LookupError, OverflowError) as error:
        raise UserError(f"{place}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _advice(text: str, error: yaml.MarkedYAMLError) -> str:
    if error.problem_mark and (reference := _BARE_REFERENCE.match(text, error.problem_mark.index - 1)):
        return f" Inside {{...}} or [...], put the value that holds {reference[0]} in quotes."
    return ""


def require_few_values(count: int, place: str) -> None:
    if count > MAX_VALUES:
        raise UserError(f"{place}: holds more than the limit of {MAX_VALUES} values.")


def tidied(text: str) -> str:
    """Undo what pasting and editors add: a Markdown fence, tabs as indentation and no-break spaces."""
    text = re.sub(r"(?m)^([ \t\xa0]*[\w.-]+:)\xa0", r"\1 ", without_a_fence(text))
    if re.search(r"(?m)^ +\S", text):  # if some lines are indented with spaces, a tab's width is unknown
        return text
    return re.sub(r"(?m)^[\t\xa0]+", lambda found: " " * len(found[0]), text)


def _require_within_limits(events: Iterable[yaml.Event], place: str) -> None:
    """Count the parser's events before building anything: a few aliases can expand to billions of values."""
    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # until it is closed, an alias to it would be endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise UserError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels.")
        require_few_values(count, place)

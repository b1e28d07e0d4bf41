"""How families of models write reasoning and tool calls, as fields of transformers' response templates."""

import re
from typing import Any, NamedTuple

END = "\0end\0"  # follows every reply that is parsed, so that a call which is left open does not parse


class Reasoning(NamedTuple):
    opening: str
    closing: str
    pattern: str = ""  # of the opening. By default it is that text, at the start of the reply.
    headers: str = ""  # the pattern of what stands around the parts of a reply, and belongs to none
    before_text: str = "\n\n"

    def written(self, thought: str, text: str) -> str:
        return f"{self.opening}\n{thought}\n{self.closing}{self.before_text}{text}"


class Calls(NamedTuple):
    field: dict[str, Any]
    wrapper: str = ""  # the pattern of what stands around all of a reply's calls
    stop_token: str = ""  # ends a turn with calls, where another token ends the rest


# A model's is the first whose opening is in its chat template.
REASONING = [
    Reasoning(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        r"<\|channel\|>analysis<\|message\|>",
        r"<\|end\|>|<\|start\|>assistant|"
        r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
        "<|start|>assistant<|channel|>final<|message|>",
    ),
    Reasoning(  # Muse
        " to=self<|message|>",
        "<|eom|>",
        r"to=self<\|message\|>",
        r"<\|eom\|>|<\|start\|>assistant|(?: ?to=(?:user|commentary))?<\|message\|>",
        "<|start|>assistant to=user<|message|>",
    ),
    Reasoning(  # Inkling
        "<|content_thinking|>",
        "<|end_message|>",
        r"<\|content_thinking\|>",
        r"<\|(?:end_message|message_model|content_text)\|>",
        "<|message_model|><|content_text|>",
    ),
    Reasoning("<|channel>thought", "<channel|>"),  # Gemma 4
    Reasoning("[THINK]", "[/THINK]"),  # Mistral
    Reasoning("<think>", "</think>"),
]


def _calls(
    opening: str, closing: str, content: str, arguments: str = "content", **options: Any
) -> dict[str, Any]:
    """The name is captured by the opening, or else it stands beside the arguments."""
    name = "{name}" if "?P<name>" in opening else "{content.name}"
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": content,
        "content_args": options,
        "repeats": True,
        "transform": {"function": {"name": name, "arguments": f"{{{arguments}}}"}},
    }


def _tagged(opening: str, closing: str, argument: str) -> dict[str, Any]:
    """Each argument is text between tags. Anything else matches with no key, which is an error."""
    return _calls(opening, closing, "xml-inline", tag_pattern=rf"{argument}|\S")


def _as_python(opening: str, closing: str) -> dict[str, Any]:
    """transformers finds such calls but cannot read them, so they come back as text."""
    return {"open": opening, "close": closing, "repeats": True}


_NAME = r"(?P<name>[\w.:/-]{1,200})"
_BAR = "\uff5c"
_DSML = f"{_BAR}DSML{_BAR} ?"
_INVOKE = rf'<(?:atem:|{_DSML})?invoke name="{_NAME}">'

HERMES = Calls(_calls("<tool_call>", rf"(?<=\}}\s*)</tool_call>|{END}", "json", "content.arguments"))

# A model's is the first that reads back what its chat template writes.
CALLS = [
    HERMES,  # Qwen 2.5 and 3, and the plain format
    Calls(  # Qwen3-Coder, Qwen 3.5, Nemotron
        _tagged(
            r"<tool_call>(?:\s*<function=" + _NAME + ">)?",
            rf"</function>\s*(?:</tool_call>|{END})",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        )
    ),
    Calls(  # GLM, Laguna
        _tagged(
            rf"<tool_call>\s*{_NAME}?",
            r"(?<=(?:</arg_value>|<tool_call>[^<]{0,200})\s*)</tool_call>",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        stop_token="<|observation|>",
    ),
    Calls(  # Llama 3
        _calls(r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")', END, "json", "content.parameters"),
        stop_token="<|eom_id|>",
    ),
    Calls(  # gpt-oss names the tool before the channel or after it
        _calls(
            rf"to=functions\.{_NAME}[^{{]{{0,80}}?<\|message\|>",
            rf"<\|call\|>|{END}",
            "json",
        ),
        wrapper=r"<\|channel\|>\w+",
        stop_token="<|call|>",
    ),
    Calls(  # Mistral
        _calls(
            rf"\[TOOL_CALLS\](?:{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\])?", rf"(?=\[TOOL_CALLS\])|{END}", "json"
        )
    ),
    Calls(  # Mistral 7B and Nemo
        _calls(r"\[TOOL_CALLS\]", END, "json")
        | {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}, "transform_each": True}
    ),
    Calls(  # DeepSeek V3 and V3.1
        _calls(
            rf"<{_BAR}tool▁call▁begin{_BAR}>"
            rf"(?:(?:function<{_BAR}tool▁sep{_BAR}>(?!\{{))?{_NAME}(?:\n```json|<{_BAR}tool▁sep{_BAR}>))?",
            rf"(?:```)?<{_BAR}tool▁call▁end{_BAR}>",
            "json",
        ),
        wrapper=f"<{_BAR}tool▁calls▁(?:begin|end){_BAR}>",
    ),
    Calls(  # DeepSeek V4, Muse
        _tagged(
            _INVOKE,
            r"</[^<>]{0,9}invoke>",
            r'<[^<>]{0,9}parameter name="(?P<key>[^"]+)"[^<>]*>(?P<value>.*?)</[^<>]{0,9}parameter>',
        ),
        wrapper=rf"</?(?:atem:|{_DSML})\w*calls>|to=[\w.:/-]{{1,200}}<\|message\|>",
    ),
    Calls(  # Gemma 4
        _calls(
            rf"<\|tool_call>(?:call:{_NAME})?",
            r"<tool_call\|>",
            "json",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        ),
        stop_token="<|tool_response>",
    ),
    Calls(  # Inkling
        _calls(
            r"[\w.:/-]{0,200}<\|content_invoke_tool_json\|>",
            rf"<\|end_message\|>|{END}",
            "json",
            "content.args",
        )
    ),
    Calls(_as_python("<|tool_call_start|>", "<|tool_call_end|>")),  # LFM2
    Calls(_as_python("<function_calls>", "</function_calls>")),  # OLMo 3
]


def response_template(reasoning: Reasoning | None, calls: Calls | None) -> dict[str, Any]:
    text = {"repeats": True, "join": "", "content_args": {"strip": False}}
    fields: dict[str, Any] = {"content": text | {"close": END}}
    if reasoning:
        fields["reasoning_content"] = text | {
            "open_pattern": reasoning.pattern or rf"\A\s*{re.escape(reasoning.opening)}",
            "close": [reasoning.closing, END],
        }
    if calls:
        fields["tool_calls"] = calls.field
    return {"start_anchor": END, "fields": fields}


def not_content(reasoning: Reasoning | None, calls: Calls | None) -> re.Pattern[str]:
    """The parser could drop these, but it searches the rest of the reply again after each."""
    return re.compile("|".join(filter(None, [reasoning and reasoning.headers, calls and calls.wrapper, END])))

"""A scripted model that writes as its family does, in ids that tokenising its text would not give."""

import json
import re
from typing import NamedTuple

from areal_bus.engines.protocol import Completion, Sampling
from areal_bus.rollout.conversation import Conversation
from areal_bus.rollout.sampler import Limits, Sampler
from areal_bus.system.meter import Meter

THOUGHT = "the sum is the start"


def tool(name, **properties):
    described = {key: {"description": "It.", **schema} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": []}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


def _deepseek(text):
    return text.replace("|", "\uff5c").replace("~", "▁")


class Family(NamedTuple):
    templates: str  # a pattern of their names
    call: str  # NAME and ARGUMENTS are filled in
    argument: str = ""  # KEY, and TEXT or VALUE. By default the arguments are JSON.
    between_arguments: str = ""
    around_calls: str = "CALLS"
    between_calls: str | None = "\n"  # None if a turn holds one call
    end_of_calls: str = ""
    thought: str = ""  # if the model opens its reasoning itself
    answer: str = "TEXT"


_HERMES = '<tool_call>\n{"name":"NAME","arguments":ARGUMENTS}\n</tool_call>'
_THINKS = "<think>\nTEXT\n</think>\n\n"
_GLM = "<tool_call>NAMEARGUMENTS</tool_call>", "<arg_key>KEY</arg_key><arg_value>TEXT</arg_value>"
_DEEPSEEK = _deepseek("<|tool~calls~begin|>CALLS<|tool~calls~end|>")
FAMILIES = [
    Family("qwen3(_v2)?", _HERMES, thought=_THINKS),
    Family(
        "qwen3_([568]|coder).*|nemotron.*",
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        "<parameter=KEY>\nTEXT\n</parameter>\n",
    ),
    Family("glm.*", *_GLM, end_of_calls="<|observation|>", thought=_THINKS),
    Family("laguna.*", *_GLM),
    Family("llama3_[12]", '{"name":"NAME","parameters":ARGUMENTS}', between_calls=None),
    Family(
        "gptoss",
        " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
        between_calls=None,
        end_of_calls="<|call|>",
        thought="<|channel|>analysis<|message|>TEXT<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>TEXT",
    ),
    Family("mistral_(large|medium).*", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", thought="[THINK]TEXT[/THINK]"),
    Family(
        "deepseekv3(_v[24])?",
        _deepseek("<|tool~call~begin|>function<|tool~sep|>NAME\n```json\nARGUMENTS\n```<|tool~call~end|>"),
        around_calls=_DEEPSEEK,
    ),
    Family(
        "deepseekv3_v[56]",
        _deepseek("<|tool~call~begin|>NAME<|tool~sep|>ARGUMENTS<|tool~call~end|>"),
        around_calls=_DEEPSEEK,
    ),
    Family(
        "deepseekv4.*",
        _deepseek('<|DSML| invoke name="NAME">\nARGUMENTS</|DSML| invoke>'),
        _deepseek('<|DSML| parameter name="KEY" string="IS_STRING">TEXT</|DSML| parameter>\n'),
        around_calls=_deepseek("\n\n<|DSML| calls>\nCALLS\n</|DSML| calls>"),
    ),
    Family(
        "muse.*",
        ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\nARGUMENTS</atem:invoke>\n'
        "</atem:function_calls>",
        '<atem:parameter name="KEY">TEXT</atem:parameter>\n',
        between_calls="<|eom|><|start|>assistant",
        thought=" to=self<|message|>TEXT<|eom|><|start|>assistant",
        answer=" to=user<|message|>TEXT",
    ),
    Family(
        "gemma4.*|diffusion_gemma",
        "<|tool_call>call:NAME{ARGUMENTS}<tool_call|>",
        "KEY:QUOTED",
        ",",
        end_of_calls="<|tool_response>",
        thought="<|channel>thought\nTEXT\n<channel|>",
    ),
    Family(
        "inkling",
        'NAME<|content_invoke_tool_json|>{"name":"NAME","args":ARGUMENTS}<|end_message|>',
        between_calls="<|message_model|>",
        thought="<|content_thinking|>TEXT<|end_message|><|message_model|>",
        answer="<|content_text|>TEXT<|end_message|>",
    ),
    Family(
        "lfm2_(2_5.*|v2)",
        "NAME(ARGUMENTS)",
        "KEY=VALUE",
        ", ",
        "<|tool_call_start|>[CALLS]<|tool_call_end|>",
        ", ",
    ),
    Family(
        "olmo3_instruct.*", "NAME(ARGUMENTS)", "KEY=VALUE", ", ", "<function_calls>CALLS</function_calls>"
    ),
    Family("cohere2", _HERMES, around_calls="CALLS<|END_RESPONSE|>", answer="TEXT<|END_RESPONSE|>"),
    Family(".*", _HERMES),
]


class Speaker:
    """An engine. Give it what to say, and it keeps each context with the ids that it sampled there."""

    def __init__(self, model, name="", **settings):
        self.model, self.chat, self.config = model, model.chat(**settings), model.config(**settings)
        self.family = next(
            one for one in FAMILIES if re.fullmatch(one.templates, name.removesuffix("_training"))
        )
        self.start()

    def start(self, prompt_json=None):
        """A new episode."""
        self.script, self.turns = [], []
        sampling = Sampling(max_new_tokens=50_000, temperature=1.0, seed=0, stop_ids=self.chat.stop_ids)
        limits = Limits(100_000, 1_000_000)
        rollout = self.config.rollout.model_copy(update={"max_prompt_tokens": 50_000})
        self.sampler = Sampler("a", self, self.chat, rollout, sampling, limits, Meter(), "generating", None)
        self.conversation = Conversation(self.sampler, *[prompt_json] * bool(prompt_json))

    def will_say(self, text="", calls=(), raw=None):
        self.script.append((text, calls, raw))

    def calls_text(self, calls):
        family = self.family
        written = [
            family.call.replace("NAME", name).replace("ARGUMENTS", self._arguments(given))
            for name, given in calls
        ]
        return family.around_calls.replace("CALLS", (family.between_calls or "").join(written))

    async def generate(self, context, sampling):
        text, calls, raw = self.script.pop(0)
        if raw is None:
            raw = self._thought(context.ids) + (
                self.calls_text(calls) if calls else self.family.answer.replace("TEXT", text)
            )
        ids = raw if isinstance(raw, list) else self.spelled(raw) + self._end(calls)
        ids = ids[: sampling.max_new_tokens]
        if sampling.should_stop:
            ids = next((ids[:end] for end in range(1, len(ids)) if sampling.should_stop(ids[:end])), ids)
        self.turns.append((list(context.ids), ids))
        return Completion(ids, [-float(len(self.turns))] * len(ids), [0] * len(ids))

    def spelled(self, text):
        """Letter by letter, but for added tokens."""
        tokenizer = self.model.tokenizer
        added, ids = tokenizer.added_tokens_decoder, []
        for token in self.model.ids(text):
            letters = list(tokenizer.convert_ids_to_tokens(token))
            ids += [token] if token in added else tokenizer.convert_tokens_to_ids(letters)
        return ids

    def _arguments(self, arguments):
        if not self.family.argument:
            return json.dumps(arguments, separators=(",", ":"))
        written = []
        for key, value in arguments.items():
            is_text, literal = isinstance(value, str), json.dumps(value)
            fills = {
                "KEY": key,
                "VALUE": literal,
                "TEXT": value if is_text else literal,
                "IS_STRING": json.dumps(is_text),
            }
            fills["QUOTED"] = f'<|"|>{value}<|"|>' if is_text else literal
            written.append(
                re.sub("|".join(fills), lambda found, fills=fills: fills[found[0]], self.family.argument)
            )
        return self.family.between_arguments.join(written)

    def _thought(self, context):
        opened = self.chat.decode(context[-20:]).rstrip()
        if opened.endswith("<think>"):
            return f"{THOUGHT}\n</think>\n\n"
        if opened.endswith("<|channel>thought"):
            return f"{THOUGHT}\n<channel|>"
        return (
            ""
            if opened.endswith(("</think>", "<channel|>"))
            else self.family.thought.replace("TEXT", THOUGHT)
        )

    def _end(self, calls):
        stop_ids = self.chat.stop_ids | self.chat.format.call_stop_ids
        named = {self.chat.decode([token]): token for token in sorted(stop_ids)}
        if calls and self.family.end_of_calls in named:
            return [named[self.family.end_of_calls]]
        ends = [
            token for name, token in named.items() if name not in (self.family.end_of_calls, "<|eom_id|>")
        ]
        return ends[-1:]

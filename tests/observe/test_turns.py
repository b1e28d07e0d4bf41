"""An answer's tree, shown as a conversation on a terminal, in the tap and in the report."""

import html
import re

import pytest

from areal_bus import events
from areal_bus.bus.summaries import summarise
from areal_bus.engines.protocol import Completion
from areal_bus.observe.speakers import Vocabulary
from areal_bus.observe.turn_lines import MARGIN, group_lines
from areal_bus.observe.turns import conversation
from areal_bus.records import Answer, Group, pack_ids
from areal_bus.rollout.tree import EpisodeTree
from tests.support.chats import ChatModel, said, template
from tests.support.processes import Call, until
from tests.support.runs import WORKERS, read_rows, succeed

ASKED = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhat is 6 times 7?<|im_end|>\n"
REPLY = "<|im_start|>assistant\n"
CALL = '<tool_call>{"name": "multiply"}</tool_call><|im_end|>'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("chatml"))


def played(model, *calls, error=None):
    """Each call is the pieces of its context and then its reply, which the next version samples."""
    tree = EpisodeTree()
    for version, (*pieces, reply) in enumerate(calls):
        context, ids = [token for piece in pieces for token in model.ids(piece)], model.ids(reply)
        tree.add(context, Completion(ids, [-1.0] * len(ids), [version] * len(ids)), len(context))
    return tree.answer(None if error else 0.5, False, error)


def lines(model, *answers, **options):
    shown = group_lines(Group(answers=list(answers)), Vocabulary.of(model.tokenizer), **options)
    return [re.sub(r", \d+ tokens", "", line) for line in shown]


def test_a_branch_says_where_it_leaves_its_parent_and_repeats_nothing(model):
    result = "\n<|im_start|>tool\n42<|im_end|>\n"
    summary = "<|im_start|>user\nSo far: 42<|im_end|>\n"
    answer = played(
        model,
        (ASKED, REPLY, CALL),
        (ASKED, REPLY, CALL, result, REPLY, "It is 42."),
        (ASKED, summary, REPLY, "42"),
        (ASKED, summary, REPLY, "forty-two"),
        (ASKED, REPLY, CALL, result, REPLY, "It is", " 41.<|im_end|>\n", REPLY, "No."),
        ("Name this chat.", "Sums"),
    )
    assert lines(model, answer) == [
        "answer 1: reward 0.5",
        *("  1. system", "    | Be brief.", "  2. user", "    | What is 6 times 7?"),
        *("  3. model, calling a tool (version 0)", f"    | {CALL}", "  4. tool result", "    | 42"),
        *("  5. model (version 1)", "    | It is 42."),
        "  branch 1, after turn 2",
        *("  6. user", "    | So far: 42", "  7. model (version 2)", "    | 42"),
        "  branch 2, after turn 6",
        *("  8. model (version 3)", "    | forty-two"),
        '  branch 3, within turn 5, after "It is 4"',
        *("  9. assistant, not sampled here", "    | 1.", "  10. model (version 4)", "    | No."),
        "  branch 4, from the start",
        *("  11. given", "    | Name this chat.", "  12. model (version 5)", "    | Sums"),
    ]


def test_a_tools_result_in_a_users_message_is_a_tools_result(model):
    result = "<|im_start|>user\n<tool_response>42</tool_response><|im_end|>\n"
    answer = played(model, (ASKED, REPLY, "{}"), (ASKED, REPLY, "{}", result, REPLY, "42"))
    assert {"  3. model, calling a tool (version 0)", "  4. tool result"} < set(lines(model, answer))


def test_raw_turns_hold_every_token(model):
    answer = played(model, (ASKED, REPLY, "a"), (ASKED, REPLY, "a", "<|im_end|>\n", REPLY, "b"))
    (path,) = conversation(Group(), answer, Vocabulary.of(model.tokenizer), raw=True)
    assert "".join(turn.text for turn in path.turns) == f"{ASKED}{REPLY}a<|im_end|>\n{REPLY}b"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss"])
def test_speakers_are_found_under_real_templates(tmp_path, name):
    model = ChatModel(tmp_path, template(name))
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 6}}}
    chat = [said("user", "QUESTION"), said("assistant", "", tool_calls=[call]), said("tool", "RESULT")]
    answer = played(model, (model.rendered(chat), "ANSWER"))
    (path,) = conversation(Group(), answer, Vocabulary.of(model.tokenizer))
    speakers = [
        [turn.speaker for turn in path.turns if word in turn.text]
        for word in ("QUESTION", '"a"' if name != "glm4moe" else "multiply", "RESULT", "ANSWER")
    ]
    assert speakers == [["user"], ["assistant"], ["tool"], ["model"]]
    assert "QUESTION" in [turn.text for turn in path.turns]


def test_text_cannot_control_the_terminal_or_pass_for_a_heading_and_is_not_repeated(model):
    forged = "\x1b[2J\r\nanswer 2: reward 1\u2028  3. tool result"
    answer = played(model, (ASKED, REPLY, forged), error=forged)
    shown = lines(model, answer, answer)
    assert all(line.isprintable() for line in shown) and f"{MARGIN}\\x1b[2J\\r" in shown
    assert [line for line in shown if not line.startswith(MARGIN)] == [
        *("answer 1: failed", "  1. system", "  2. user", "  3. model (version 0)", "  error"),
        *("answer 2: failed", "  the prompt is that of answer 1", "  3. model (version 0)"),
        "  the error is that of answer 1",
    ]


def test_a_summary_holds_only_episodes_and_only_as_many_as_fit():
    def summary(given, answers):
        answer = Answer.of([1] * (given + 1), [0] * (given + 1), [-1] * given + [0], 1.0)
        group = Group(raw_prompt_ids=pack_ids([1]), answers=[answer] * answers)
        return summarise(0, events.GroupDone(key="g0.0", group=group), "any", "controller")

    assert summary(0, 4).group is None and summary(10, 4).text is None
    assert len(summary(30_000, 4).group.answers) == 2 and "2 of 4 answers" in summary(30_000, 4).text
    assert summary(70_000, 1).group is None and "1 of 1 answers" in summary(70_000, 1).text


async def asks_twice(episode):
    first = await episode.chat(episode.messages, max_new_tokens=3)
    await episode.chat([*episode.messages, first, said("user", "go on")], max_new_tokens=3)
    reply = await episode.chat([said("user", "sum it up")], max_new_tokens=3)
    return await episode.grade(reply["content"])


def test_the_tap_its_recording_and_the_report_show_a_runs_branches(run, command, tmp_path):
    controller = run.controller(f"rollout.workflow={__file__}:asks_twice", "rollout.max_new_tokens=40")
    file, options = tmp_path / "events.jsonl", ("--json", "--answers")
    taps = (
        command("tap", run.folder.path, *options, "--record", file),
        command("tap", run.folder.info().address, *options),
    )
    until(lambda: all(tap.out for tap in taps))
    succeed([controller, *taps, *(run.worker(role) for role in WORKERS)])
    assert all(row["paths_mean"] >= 2 for row in run.metrics())
    for shown in (*(tap.out for tap in taps), Call("tap", file, *options).succeed()):
        groups = [event for event in read_rows(shown) if event["event"] == "GroupDone"]
        assert len(groups) >= 6
        assert all(
            event["text"].count(f"{MARGIN}sum it up a:") == 4 and event["paths"] >= 8 for event in groups
        )
    assert "raw_ids" not in file.read_text()

    Call("report", run.folder.path).succeed()
    page = html.unescape((run.folder.path / "report.html").read_text())
    assert 'alt="Paths in an answer"' in page
    assert page.count('within turn 1, after "q:"') == page.count(">sum it up a:</pre>") == 9
    assert page.count('<pre class="answer"><span class="v') == 27

"""`areal-bus rollouts`: text, filters and exports."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import areal_bus
from areal_bus.api import rollouts
from areal_bus.engines.protocol import Completion
from areal_bus.observe import parquet
from areal_bus.observe.export import answers_writer
from areal_bus.records import Answer, Group, Rollout, pack_ids
from areal_bus.rollout.tree import EpisodeTree
from areal_bus.store.evaluations import EvaluatedGroup, EvaluationWriter
from areal_bus.store.folder import RunFolder, RunInfo
from areal_bus.store.lines import append_rows
from areal_bus.store.rollouts import write_rollouts
from tests.support.chats import ChatModel
from tests.support.runs import questions, read_rows, write_rows
from tests.test_examples import blocks, commands

PAGE = Path(__file__).parents[2] / "docs/reading.md"
ASKED, REPLY = "<|im_start|>user\nWhat is 6 times 7?<|im_end|>\n", "<|im_start|>assistant\n"
SETS = "../up", "..\\UP", "数学 " * 100


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("chatml"))


@pytest.fixture
def folder(tmp_path, model):
    """Steps 3 to 5 of 5 are kept, and so are the evaluations of steps 0 and 4, but not that of step 2."""

    def answer(text, reward, error=None, **logged):
        ids = model.ids(f"{text}<|im_end|>")
        plain = Answer.of(ids, [-0.5] * len(ids), [0] * len(ids), reward, error=error)
        return plain.model_copy(update={"logged": {f"judge/{name}": x for name, x in logged.items()}})

    def group(source, *answers):
        return Group(raw_prompt_ids=pack_ids(model.ids(ASKED + REPLY)), answers=list(answers), source=source)

    made = RunFolder(tmp_path / "run")
    made.create()
    made.write_info(RunInfo(id="run", model_fingerprint="", data_fingerprint=""))
    made.config.write_text(json.dumps({"model": str(tmp_path / "gone"), "data": {"train": "rows.jsonl"}}))
    model.tokenizer.save_pretrained(made.weights(5))
    append_rows(made.metrics, [{"step": step} for step in range(1, 6)])
    right = answer("42", 1.0, reason="Right.\n\x1b[2JWell done.", style=0.25)
    groups = [
        group("math", right, answer("41", 0.0)),
        group("chat", answer("Hi", 0.5), answer("?", None, "no")),
    ]
    for step in (3, 4, 5):
        trained = [
            Rollout(lease=f"g{row}.0", row=row, epoch=0, fate="trained", group=found)
            for row, found in enumerate(groups)
        ]
        write_rollouts(made.rollouts(step), trained)
    dropped = Rollout(lease="g9.0", row=9, epoch=0, fate="prompt_too_long", group=Group(source="math"))
    write_rollouts(made.rollouts(6), [dropped])
    for step in (0, 2, 4):
        for number, name in enumerate(SETS):
            append_rows(made.evals, [{"step": step, "set": name}])
            writer = EvaluationWriter(made, step, name, 2)
            for row in (1, 0) if step != 2 else ():
                found = group("", answer(f"{step} {number} {row}", step / 4))
                writer.add(EvaluatedGroup(lease="e", row=row, discarded=None, group=found))
    return made


def rows(call, *options):
    return read_rows(call("rollouts", "run", *options).out)


def test_text_adds_the_prompt_and_the_response_and_changes_nothing_else(call, folder):
    plain, with_text = rows(call), rows(call, "--text")
    assert with_text == list(rollouts(folder.path, text=True))
    assert plain == list(rollouts(folder.path, step=None, source=None, row=None))
    texts = [(row.pop("prompt"), row.pop("response")) for row in with_text]
    assert with_text == plain
    assert texts == [(ASKED + REPLY, text) for text in ("42", "41", "Hi", "?")] * 3 + [("", "")]
    assert (plain[0]["source"], plain[0]["figures"]) == ("math", {"judge/style": 0.25})
    assert [row["reason"] for row in plain[:2]] == ["Right.\n\x1b[2JWell done.", None]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--step 4", [(4, 1), (4, 0), (4, 0.5), (4, None)]),
        ("--step last --source chat", [(5, 0.5), (5, None)]),
        ("--step 3-4 --min-reward 1", [(3, 1), (4, 1)]),
        ("--step 4- --min-reward 0.5 --max-reward 0.5", [(4, 0.5), (5, 0.5)]),
        ("--step first,5 --step 3 --max-reward 0", [(3, 0), (5, 0)]),
        ("--row 9 --source math --source chat", [(6, None)]),
    ],
)
def test_an_answer_must_pass_every_filter(call, folder, options, expected):
    assert [(row["at_step"], row["reward"]) for row in rows(call, *options.split())] == expected


def test_sets_of_any_name_are_kept_apart_within_the_folder(call, folder):
    assert len(list(folder.path.glob("evaluations/[04]/*.msgpack"))) == 6
    for number, name in enumerate(SETS):
        found = rows(call, "--eval", "--text", "--set", name)
        assert [(row["set"], row["step"], row["row"], row["response"]) for row in found] == [
            (name, step, row, f"{step} {number} {row}") for step in (0, 4) for row in (0, 1)
        ]
    found = rollouts(folder.path, eval=True, step=4, source=SETS[0], row=[1])
    assert [(row["fate"], row["score"]) for row in found] == [("evaluated", 1.0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            "--step 1-2",
            "does not keep the training answers of steps 1-2. It has those of steps 3-6: keep.rollouts",
        ),
        ("--step 70", "no training answers of step 70. It has those of steps 3-6"),
        ("--eval --step 2", "evaluation answers of step 2. It has those of steps 0, 4: keep.evaluations"),
        ("--step 5-3", "Write 3-5"),
        ("--step three", "'three' names no steps"),
        ("--step=", "'' names no steps"),
        ("--source maths", "is from 'maths'. They are from 'chat', 'math'"),
        ("--eval --set up", "is from 'up'. They are from '../up'"),
        ("--min-reward 1 --max-reward 0", "Swap"),
        ("--min-reward nan", "must be a number"),
        ("--text --tokenizer run", "run is not a folder with a tokenizer's files"),
        ("--tokenizer run", "is for --text"),
        ("--output a.csv", ".parquet or .jsonl"),
        ("--output run/eval.jsonl", "not an earlier export"),
        ("--output run/run.json/a.parquet", "cannot write it"),
        ("--show --output a.jsonl", "Give one"),
    ],
)
def test_a_mistake_is_named_and_prints_no_rows(call, folder, options, message):
    said = call("rollouts", "run", *options.split(), status=2)
    assert message in said.err and not said.out


def test_less_than_was_asked_for_is_never_silent(folder):
    with pytest.warns(match="does not keep the training answers of step 2"):
        assert len(list(rollouts(folder.path, step="2-3"))) == 4
    with pytest.warns(match="none of 12 answers passed the filters"):
        assert not list(rollouts(folder.path, min_reward=2))
    found = rollouts(folder.path, step=range(3, 5))
    folder.rollouts(4).unlink()
    with pytest.warns(match="deleted .*4.msgpack before it was read"):
        assert len(list(found)) == 4
    shutil.rmtree(folder.path / "evaluations")
    with pytest.raises(areal_bus.UserError, match="earlier releases kept none"):
        rollouts(folder.path, eval=True)
    folder.evals.unlink()
    with pytest.raises(areal_bus.UserError, match="has finished no evaluation"):
        rollouts(folder.path, eval=True)


def test_without_a_tokenizer_text_is_refused_until_one_is_named(call, folder, tmp_path):
    folder.weights(5).rename(tmp_path / "moved")
    assert "--tokenizer" in call("rollouts", "run", "--text", status=2).err
    assert rows(call, "--text", "--tokenizer", "moved")[0]["response"] == "42"


def test_conversations_have_reasons_and_cannot_drive_the_terminal(call, folder):
    assert call("rollouts", "run", "--show", "--step", 3, "--min-reward", 1).out.splitlines() == [
        *("== step 3, math, row 0, trained", "answer 1: reward 1, judge/style=0.25"),
        *("  1. user", "    | What is 6 times 7?", "  2. model (version 0, 3 tokens)", "    | 42<|im_end|>"),
        *("  reason", "    | Right.", "    | \\x1b[2JWell done.", ""),
    ]


def test_the_turns_of_an_answer_cover_every_path_once(call, folder, model):
    result, summary = "\n<|im_start|>tool\n42<|im_end|>\n", "<|im_start|>user\nSo far: 42<|im_end|>\n"
    tree = EpisodeTree()
    for *pieces, reply in (
        (ASKED, REPLY, "Wait.<|im_end|>"),
        (ASKED, REPLY, "Wait.<|im_end|>", result, REPLY, "It is 42."),
        (ASKED, summary, REPLY, "42"),
    ):
        context, ids = [token for piece in pieces for token in model.ids(piece)], model.ids(reply)
        tree.add(context, Completion(ids, [-1.0] * len(ids), [0] * len(ids)), len(context))
    group = Group(answers=[tree.answer(1.0, False, None)])
    write_rollouts(folder.rollouts(5), [Rollout(lease="g", row=0, epoch=0, fate="trained", group=group)])
    (row,) = rows(call, "--text", "--step", 5)
    assert row["response"] == f"Wait.<|im_end|>{result}{REPLY}It is 42."
    assert [(turn["path"], turn["speaker"], turn["text"]) for turn in row["turns"]] == [
        *((0, "user", "What is 6 times 7?"), (0, "model", "Wait.<|im_end|>"), (0, "tool", "42")),
        *((0, "model", "It is 42."), (1, "user", "So far: 42"), (1, "model", "42")),
    ]
    call("rollouts", "run", "--text", "--step", 5, "--output", "a.parquet")
    assert pq.read_table("a.parquet")["turns"].to_pylist() == [row["turns"]]


@pytest.mark.parametrize("options", ["--text", "--eval --text", "--step 6", "--min-reward 9"])
def test_parquet_has_every_field_under_one_schema(call, folder, options, monkeypatch):
    monkeypatch.setattr(parquet, "_TOKENS", 1)
    call("rollouts", "run", *options.split(), "--output", "a.jsonl")
    call("rollouts", "run", *options.split(), "--output", "a.parquet")
    expected, file = read_rows(Path("a.jsonl").read_text()), pq.ParquetFile("a.parquet")
    assert file.schema_arrow.equals(parquet.SCHEMA) and len(pd.read_parquet("a.parquet")) == len(expected)
    assert file.num_row_groups == len(expected)
    for row, wanted in zip(file.read().to_pylist(), expected, strict=True):
        row |= {name: json.loads(row[name]) for name in ("rewards", "figures", "logged")}
        assert row == dict.fromkeys(row) | {"logged": {}} | wanted


def test_half_of_a_character_in_a_reason_does_not_cost_the_export(tmp_path):
    with answers_writer(
        str(tmp_path / "a.parquet")
    ) as write:  # as `eval --answers` does, with no bus between
        write({"reason": "é \ud83d \x00", "figures": {"\udc80": 1}, "sequences": []})
    (row,) = pq.read_table(tmp_path / "a.parquet").to_pylist()
    assert (row["reason"], json.loads(row["figures"])) == ("é ? \x00", {"\udc80": 1})


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_an_export_replaces_only_an_export_and_only_when_it_is_whole(call, folder, tmp_path, name):
    path = tmp_path / "exports" / name
    call("rollouts", "run", "--output", path)
    longer = path.read_bytes()
    call("rollouts", "run", "--step", 3, "--output", path)
    assert (before := path.read_bytes()) != longer
    folder.rollouts(5).write_bytes(folder.rollouts(5).read_bytes()[:-1])
    assert "5.msgpack is damaged" in call("rollouts", "run", "--output", path, status=1).err
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before
    data = pd.DataFrame(questions(2))
    data.to_parquet(path) if name == "a.parquet" else write_rows(path, questions(2))
    assert "not an earlier export" in call("rollouts", "run", "--output", path, status=2).err


def test_the_pages_commands_and_programs_read_a_real_run(run, call, command, capfd, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    run.folder = RunFolder(tmp_path / "runs/quickstart")
    run.finish(f"output={run.folder.path}", run.eval_set(questions(3)), "eval.samples=2", "train.steps=2")
    *readings, evaluating = commands(PAGE, "areal-bus")
    worst, before_and_after, as_text, _ = (call(*arguments).out for arguments in readings)
    assert "== step 2, row" in worst and "== step 1" not in worst
    assert [line for line in before_and_after.splitlines() if line.startswith("==")] == [
        f"== step {step}, set held, row 0, evaluated" for step in (0, 2)
    ]
    assert all(row["prompt"].startswith("q:what is") for row in read_rows(as_text)[:16]) and as_text
    table = pd.read_parquet("answers.parquet")
    assert list(table.groupby("step").score.mean()) == pytest.approx([row["accuracy"] for row in run.evals()])
    assert list(table.row) == [0, 0, 1, 1, 2, 2] * 2
    for program, shown in zip(blocks(PAGE, "python"), ("held", *table.response.iloc[[0, -1]]), strict=True):
        exec(program, {})
        assert shown in capfd.readouterr().out

    (result,) = read_rows(command(*evaluating).succeed())
    kept = pd.read_json("final.jsonl", lines=True, dtype=False)
    assert len(kept) == 6 and kept.score.mean() == pytest.approx(result["accuracy"])
    assert set(kept.prompt) == set(table.prompt)

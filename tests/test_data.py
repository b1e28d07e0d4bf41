"""Data files: what is understood, and what each mistake is told."""

import gzip
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from areal_bus import UserError
from areal_bus.config.load import default_config
from areal_bus.data.dataset import DataSet
from areal_bus.rollout.chat import Chat
from tests.support.models import make_tokenizer
from tests.support.runs import read_rows, write_rows

ROWS = [{"question": 'Café, "1 + 1"?', "answer": "2"}, {"question": "Half of\n7?", "answer": "3.5"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'question,answer\n"Café, ""1 + 1""?",2\n"Half of\n7?",3.5\n'
EXPECTED = [
    {"messages": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in ROWS
]
SAVED = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank.jsonl": "\n" + LINES.replace("\n", "\n  \n").rstrip(),
    "numbers.jsonl": LINES.replace('"2"', "2.0").replace('"3.5"', "3.5"),
    "fenced.jsonl": f"```json\n{LINES}```\n",
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=1),
    "sloppy.json": f"// mine\n[{LINES.replace('}', ',},')}]",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({key: {str(n): row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "plain.csv": TABLE,
    "fenced.csv": f"```csv\n{TABLE}Total,5.5\n```\n",
    "excel.csv": TABLE.replace("\n", "\r\n").encode("cp1252"),
    "titled.csv": "My tasks, 2026\n\n" + TABLE.replace("question,answer", " Question , ANSWER") + ",\n",
    "german.csv": "sep=;\n" + TABLE.replace("n,a", "n;a").replace('",', '";').replace("3.5", "3,5"),
    "indexed.csv": ',question,answer,\n0,"Café, ""1 + 1""?" ,2,\n1, "Half of\n7?",3.5,\n',
    "tabs.tsv.gz": gzip.compress(TABLE.replace("n,a", "n\ta").replace('",', '"\t').encode()),
    "unicode.txt": TABLE.replace("n,a", "n\ta").replace('",', '"\t').encode("utf-16"),
}
SHARED_FILES = {
    # file: its rows, and the first one's answer or kind of tests
    "gsm8k/train.jsonl": (7473, "72"),
    "gsm8k/test.jsonl": (1319, "18"),
    "word_problems/train.jsonl": (2000, None),
    "word_problems/test.jsonl": (128, None),
    "math/aime2024.jsonl": (30, "204"),
    "math/math500.jsonl": (500, "\\left( 3, \\frac{\\pi}{2} \\right)"),
    "code/HumanEval.jsonl": (164, "asserts"),
    "code/mbpp.jsonl": (648, "asserts"),
    "code/apps_stdio.jsonl": (87, "stdio"),
    "layouts/areal_boba_code.jsonl": (5, "stdio"),
    "layouts/areal_boba_math.jsonl": (10, "37"),
    "layouts/dapo_math_17k.parquet": (25, "34"),
    "layouts/deepscaler_aime.json": (20, "60"),
    "layouts/roll_deepmath.jsonl": (20, "1"),
    "layouts/slime_dapo.jsonl": (27, "34"),
    "layouts/verl_deepscaler.parquet": (25, None),
    "layouts/verl_gsm8k.jsonl": (20, "72"),
}


def data_set(source, *overrides):
    config = default_config([f"data.train={source}", *overrides])
    return DataSet(config.data.train, config)


def read(source, *overrides):
    return list(data_set(source, *overrides).as_understood())


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_the_same(name, tmp_path):
    assert read(save(tmp_path / name, SAVED[name])) == EXPECTED


@pytest.mark.parametrize(
    "written",
    ["-1234.5", "−1234.5", "-1,234.5", "-1.234,5", "-1\xa0234,5", "1234.5-", "-１２３４.５", "-1.2345E+03"],
)
def test_a_number_reads_the_same_however_it_is_written(written, tmp_path):
    assert (
        read(write_rows(tmp_path / "a.jsonl", [{"question": "a", "answer": written}]))[0]["answer"]
        == "-1234.5"
    )


def test_folders_patterns_lists_and_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[:1]), tmp_path / "a.parquet")
    write_rows(tmp_path / "b.jsonl", ROWS[1:])
    save(tmp_path / "README.md", "Not data.")
    assert read(tmp_path) == read(f"{tmp_path}/?.*") == EXPECTED
    assert read(f"[{tmp_path}/b.jsonl, {tmp_path}/a.parquet]") == EXPECTED[::-1]


def test_a_hugging_face_data_set_gives_the_split_that_suits(tmp_path, monkeypatch, command):
    assert default_config(["data.train=openai/gsm8k:main"]).data.train == "hf:openai/gsm8k:main"
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "set").mkdir()
    write_rows(folder / "train.jsonl", ROWS)
    write_rows(folder / "test.jsonl", ROWS[1:])
    assert read(f"hf:{folder}") == EXPECTED and read(f"hf:{folder}::test") == EXPECTED[1:]
    assert len(DataSet(f"hf:{folder}", default_config([]), held_out=True)) == 1
    with pytest.raises(UserError, match="name one of its splits"):
        read(f"hf:{folder}::dev")
    with pytest.raises(UserError, match="did not provide it"):
        read("nobody/absent")


@pytest.mark.parametrize("name", SHARED_FILES)
def test_public_layouts_need_no_settings(name, shared_data):
    tasks, (rows, first) = read(shared_data / name), SHARED_FILES[name]
    assert len(tasks) == rows and all(("answer" in task) != ("tests" in task) for task in tasks)
    assert first in (None, tasks[0].get("answer") or tasks[0]["tests"]["kind"])
    assert ("prompt" in tasks[0]) == ("boba" in name)


def test_every_public_layout_trains_in_one_mixed_run(run, shared_data, tmp_path):
    sets = [data_set(shared_data / name) for name in SHARED_FILES]
    shortest = [min(each, key=lambda task: len(task.prompt_json)) for each in sets]
    write_rows(
        run.data, [json.loads(each._rows[task.row]) for each, task in zip(sets, shortest, strict=True)]
    )
    run.finish(
        "reward.function=auto",
        f"train={{steps: 1, batch_size: {len(sets)}}}",
        "rollout={max_prompt_tokens: 2000, group_size: 2}",
    )
    assert [(row["samples"], row["grading_errors"], row["dropped"]) for row in run.metrics()] == [
        (2 * len(sets), 0, {})
    ]


def test_other_columns_a_system_prompt_and_a_template_are_settings(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1 + 1?"}]
    file = write_rows(tmp_path / "a.jsonl", [{"Chat": chat, "meta": {"gold": 2}, "unit": "cm"}])
    keys = "data.prompt_key=chat", "data.answer_key=meta.gold"
    assert read(file, *keys) == [{"messages": chat, "answer": "2"}]
    (task,) = read(
        file, *keys, "data.system_prompt=Think.", "data.prompt_template={prompt} In {unit}, \\boxed{unit}{}"
    )
    assert [each["content"] for each in task["messages"]] == ["Think.", "1 + 1? In cm, \\boxed{unit}{}"]
    assert read(file, *keys, "data.chat_template=false")[0]["prompt"] == "Be brief.\n\n1 + 1?"


async def test_a_prompt_is_wrapped_once_at_most(tmp_path, tiny_model):
    async def prompts(model, *overrides):
        rows = [{"prompt": text, "answer": 1} for text in ("why?", "q:why? a:", "<|im_start|>why?")]
        chat = Chat(model, default_config(overrides).data)
        return [(await chat.prompt(task)).text for task in data_set(write_rows(tmp_path / "a.jsonl", rows))]

    assert await prompts(tiny_model) == ["q:why? a:", "q:why? a:", "<|im_start|>why?"]
    tokenizer, model = make_tokenizer(), tmp_path / "model"
    tokenizer.chat_template = "{{ mood }}{{ messages[0].content }}"
    tokenizer.save_pretrained(model)
    (model / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    assert (await prompts(model, "data.chat_template_args.mood=calm"))[0] == "calmwhy?"
    (model / "chat_template.jinja").unlink()
    assert (await prompts(model))[0] == "why?"


def test_a_code_prompt_gives_the_signature_and_the_format_but_no_result(tmp_path):
    row = {"text": "Add.", "code": "def add(a, b=1): return a + b", "test_list": ["assert add(1, 2) == 777"]}
    prompt = read(write_rows(tmp_path / "a.jsonl", [row]))[0]["messages"][0]["content"]
    assert "def add(a, b=1):" in prompt and "```python code block" in prompt
    assert "777" not in prompt and "return" not in prompt


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            '{"problem": "a", "gold": 1}',
            'no answer. The columns are "problem", "gold"; set data.answer_key=gold.',
        ),
        ('{"text": "a", "answer": 1}', "set data.prompt_key=text."),
        ('{"question": "a", "answer": null}', '"answer" must hold an answer'),
        ('{"question": "a", "answer": [1, 2]}', '"answer" is a list'),
        ('{"question": "a", "answer": "(2)"}', "may mean a negative number"),
        ('{"question": " ", "answer": 1}', '"question" is empty'),
        ('{"messages": [{"role": "assistant", "content": "2"}], "answer": 2}', "give the answer away"),
        ('{"question": 7, "answer": 1}', "must be text"),
        ('{"question": "\\ud83d", "answer": 1}', "surrogate"),
        ('{"question": "a", "tests": ["assert f(1"]}', "not valid Python"),
        ('{"question": "a", "tests": ["assert 1"]}', "use nothing that the program would define"),
        ('{"question": "a", "input_output": {"inputs": [], "outputs": []}}', "not empty"),
        ('{"question": "a", "answer": 1', "not valid JSON"),
        ("[1]", "not an object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a": ' + "[" * 40 + "]" * 40 + "}", "limit is 32 levels"),
        ('{"question": "' + "a" * (9 << 20) + '"}', "limit of 8388608 characters"),
        ('{"question": "a", "answer": "' + "(" * 40 + '"}', "limit of 32 levels"),
        ('{"question": "a", "answer": "' + "1" * 3000 + '"}', "limit of 2000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_by_its_line(line, words, tmp_path):
    with pytest.raises(UserError, match=f"train.jsonl, line 4: .*{re.escape(words)}"):
        read(save(tmp_path / "train.jsonl", f"{LINES}\n{line}\n"))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "question,answer\nOne, or two?,1\n", "line 2: 3 cells under 2 headings"),
        ("a.csv", 'question,answer\na,1\n"Open,1\nb,2\n', "line 3: a quote is not closed"),
        ("a.csv", "question;answer\na;1,234\n", "Set data.decimal_comma"),
        ("a.csv", "question,answer,Answer\na,1,2\n", '2 columns are headed "answer"'),
        ("a.csv", "question,answer\nСколько,1\n".encode("cp1251"), "Save it as UTF-8"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.xlsx", b"PK\x03\x04", "Excel"),
        ("a.parquet", b"PAR1 and no more", "damaged Parquet"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "cut short"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows (train, test)"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_explained(name, content, words, tmp_path):
    with pytest.raises(UserError, match=re.escape(words)):
        read(save(tmp_path / name, content))


def test_the_data_command_prints_each_task(command, tmp_path):
    assert read_rows(command("data", save(tmp_path / "a.csv", TABLE)).succeed()) == EXPECTED


def test_a_task_whose_first_cell_says_sum_is_no_row_of_totals(tmp_path):
    (tmp_path / "a.csv").write_text("topic,question,answer\nsum,What is 1 and 1?,2\nsum,1+2,3\nSum,,5\n")
    assert len(DataSet(str(tmp_path / "a.csv"), default_config([]))) == 2

"""Data files as people save them: the rows that are found, and what each mistake is told."""

import gzip
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from areal_bus import UserError
from tests.support.data_files import EXPECTED, LINES, ROWS, TABLE, data_set, read, save
from tests.support.runs import write_rows

# Fingerprints of ROWS: as compact lines of JSON, and as the reader writes them where it has no such lines.
AS_WRITTEN, REWRITTEN = "cc57a5d5a213caa4ea92d248c4d01fd0", "90bef9b1f3b23831c8dfbab6d28d345a"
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


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_the_same(name, tmp_path):
    assert read(save(tmp_path / name, SAVED[name])) == EXPECTED


def test_folders_patterns_lists_and_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[:1]), tmp_path / "a.parquet")
    write_rows(tmp_path / "b.jsonl", ROWS[1:])
    save(tmp_path / "README.md", "Not data.")
    assert read(tmp_path) == read(f"{tmp_path}/?.*") == EXPECTED
    assert read(f"[{tmp_path}/b.jsonl, {tmp_path}/a.parquet]") == EXPECTED[::-1]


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


def test_a_task_whose_first_cell_says_sum_is_no_row_of_totals(tmp_path):
    (tmp_path / "a.csv").write_text("topic,question,answer\nsum,What is 1 and 1?,2\nsum,1+2,3\nSum,,5\n")
    assert len(data_set(tmp_path / "a.csv")) == 2


@pytest.mark.parametrize(
    ("name", "content", "fingerprint"),
    [
        ("a.jsonl", LINES.replace(": ", ":"), AS_WRITTEN),
        ("a.jsonl", "\ufeff" + LINES.replace(": ", ":").replace("\n", ",\r\n").rstrip(), AS_WRITTEN),
        ("a.jsonl", LINES.replace(": ", ":").replace("}\n", "} // checked\n"), REWRITTEN),
        ("a.json", LINES.replace(": ", ":"), REWRITTEN),
        ("a.csv", TABLE.encode("cp1252"), REWRITTEN),
    ],
    ids=["lines", "untidy lines", "lines with comments", "document", "table"],
)
def test_a_file_keeps_the_fingerprint_that_stopped_runs_have_stored(name, content, fingerprint, tmp_path):
    assert data_set(save(tmp_path / name, content)).fingerprint == fingerprint


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_single_backslash_is_refused_and_not_dropped(name, tmp_path):
    with pytest.raises(UserError, match=r"line 3: not valid JSON \(Invalid \\escape"):
        read(save(tmp_path / name, LINES + r'{"question": "\sqrt 4", "answer": 2}'))

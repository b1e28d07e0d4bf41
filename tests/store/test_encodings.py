"""Text in each promised encoding reads as it was written, and text in any other is refused."""

import gzip
import json
import os

import pytest
from structlog.testing import capture_logs

from areal_bus import UserError, load_config
from areal_bus.store.text import open_text
from tests.support.data_files import read, save

WESTERN = [
    "½",
    "°",
    "£",
    "Add ½ cup.",
    "It is 20°C.",
    "It costs £5.",
    "½ of £3 at 20°",
    "£½",
    "2 × 3 ÷ 4² – €1…",
    "Café, naïve, Größe, ação, ¿qué?",
    "“It’s” ‘so’",
]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
FILLER = "plain text\n" * 300_000


def text_of(path):
    with open_text(path) as file:
        return file.read()


def read_back(text, encoding, folder):
    """The text, after it was saved in a table, in JSON Lines and in a config."""
    files = {
        "a.csv": f'question,answer\r\n"{text}",1\r\n',
        "a.jsonl": json.dumps({"question": text, "answer": 1}, ensure_ascii=False) + "\n",
        "a.yaml": f'model: a/b\ndata:\n  train: a.csv\n  system_prompt: "{text}"\n',
    }
    *data, config = (save(folder / name, content.encode(encoding)) for name, content in files.items())
    prompts = [read(path)[0]["messages"][0]["content"] for path in data]
    return [*prompts, load_config(config).data.system_prompt]


@pytest.mark.parametrize("text", WESTERN)
def test_a_short_windows_1252_file_reads_as_written_with_a_warning(text, tmp_path):
    with capture_logs() as logs:
        assert read_back(text, "cp1252", tmp_path) == [text] * 3
    assert sum("Windows-1252" in entry["event"] for entry in logs) == 3


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_short_unicode_file_reads_as_written_with_no_warning(encoding, tmp_path):
    with capture_logs() as logs:
        for text in ("1 + 1?", "½", "€5", "x ≤ √2", "Сколько?", "一共有多少个苹果" * 20, "😀"):
            assert read_back(text, encoding, tmp_path) == [text] * 3
        assert text_of(save(tmp_path / "a", ("\x1b[0m" + "a" * 200).encode(encoding))).endswith("a")
    assert not logs


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_gzip_and_a_late_first_accent_make_no_difference(encoding, tmp_path):
    for text in ("Add ½ cup.\n", FILLER + "Add ½ cup.\n"):
        assert text_of(save(tmp_path / "a", text.encode(encoding))) == text
        assert text_of(save(tmp_path / "a.gz", gzip.compress(text.encode(encoding), 1))) == text


@pytest.mark.parametrize("before", range((1 << 20) - 3, (1 << 20) + 1))
def test_a_character_may_lie_across_the_end_of_a_block(before, tmp_path):
    text = "a" * before + "€ and € and €"
    assert text_of(save(tmp_path / "a", text)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("question,answer\n½,1\n\x1a", "cp1252"),
        ("question,answer\na,1\n\x1a", "utf-8"),
        ('<meta charset="windows-1252"> ½\n', "utf-8"),
        ("# coding: utf-8\n½\n", "cp1252"),
        ("ID3,question\n1,½\n", "utf-8"),
        ("", "utf-8"),
    ],
)
def test_what_a_file_says_does_not_change_how_it_is_decoded(text, encoding, tmp_path):
    assert text_of(save(tmp_path / "a", text.encode(encoding))) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *(("Add ½ cup.\n", encoding) for encoding in UNICODE),
        *(("a" * before + "é\n", "utf-8") for before in (4095, 8191, 10_000)),  # past what can be peeked at
    ],
    ids=lambda value: value[:10],
)
def test_a_pipe_reads_as_a_file_does(text, encoding, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    content = text.encode(encoding)
    with path.open("r+b", buffering=0) as writer:  # opening it to read and write does not wait
        writer.write(content)
        with open_text(path) as file:
            writer.close()
            assert file.read() == text


@pytest.mark.parametrize(
    "content",
    [
        "Сколько будет 1 + 1?".encode("cp1251"),
        "りんごは何個ですか".encode("shift_jis"),
        "一共有多少个苹果".encode("gbk"),
        "사과는 몇 개".encode("euc_kr"),
        "Café or ".encode() + "café".encode("cp1252"),
        "x ≤ 2, x ≥ 1".encode()[:-3] + b" 1",
    ],
    ids=["cp1251", "shift_jis", "gbk", "euc_kr", "mixed", "damaged"],
)
@pytest.mark.parametrize("before", ["", FILLER], ids=["early", "late"])
def test_text_in_another_encoding_is_refused(content, before, tmp_path):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        text_of(save(tmp_path / "a", before.encode() + b"question,answer\n" + content + b",1\n"))

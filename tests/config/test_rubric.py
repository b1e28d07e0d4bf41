"""A judge's rubric, from a file as people save it."""

import pytest

from areal_bus import UserError
from areal_bus.config.judge import make_portable

RUBRIC = "Score the café’s reply.\nGive 10 if it is polite."


def read(path):
    reward = {"judge": {"rubric": {"file": str(path)}}}
    make_portable(reward)
    return reward["judge"]["rubric"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_rubric_reads_the_same_in_any_usual_encoding(tmp_path, encoding, newline):
    (path := tmp_path / "rubric.md").write_text(f"\n{RUBRIC}\n", encoding=encoding, newline=newline)
    assert read(path) == RUBRIC


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \r\n", "is empty"),
        (b"a" * (2**20 + 1), "over the limit of 1048576 characters"),
        (b"PK\x03\x04\x14\x00\x06\x00\xdf\xa4\xd2\x6c", "Save it as UTF-8"),
    ],
    ids=["empty", "too long", "a Word file"],
)
def test_a_file_that_is_no_rubric_is_refused_by_name(tmp_path, content, message):
    (path := tmp_path / "rubric.md").write_bytes(content)
    with pytest.raises(UserError, match=rf"^reward\.judge\.rubric: .*rubric\.md.*{message}"):
        read(path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a\0b", "null byte"), ("~a\0b/c", "null byte"), (".", "Is a directory"), ("absent.md", "no such file")],
)
def test_a_name_that_is_no_file_is_refused_with_the_cause(name, cause):
    with pytest.raises(UserError, match=rf"^reward\.judge\.rubric: cannot read .*{cause}"):
        read(name)

"""Rows from CSV and TSV files, as spreadsheets and people save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import structlog

from areal_bus.config.schema import DataConfig
from areal_bus.data.columns import ANSWER_KEYS, PROMPT_KEYS, plain_name
from areal_bus.data.json_files import MAX_ROW_CHARACTERS, TOO_LONG
from areal_bus.errors import UserError
from areal_bus.store.text import open_text, without_a_fence

log = structlog.get_logger()
_TOTALS = ("total", "totals", "grand total", "sum")
_DELIMITERS = ",\t;|"
_ROWS_TO_SEARCH = 50
_PADDING = " \t\xa0\ufeff\x1a"
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+")
_AMBIGUOUS_COMMA = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def table_rows(path: Path, config: DataConfig) -> Iterator[tuple[str, int, Any, None]]:
    with open_text(path) as file:
        text = without_a_fence(file.read())
    delimiter, header_index = _find_the_header(text[: 1 << 20], config)
    reader = _reader(text, delimiter)
    decimal_commas = delimiter == ";" if config.decimal_comma is None else config.decimal_comma
    line = 1
    try:
        header = [cell.strip(_PADDING) for cell in next(islice(reader, header_index, None), [])]
        _require_distinct(header, path)
        line = reader.line_num + 1
        for raw in reader:
            cells = [cell.strip(_PADDING) for cell in raw]
            is_comment = cells[:1] and cells[0].startswith("# ") and not any(cells[1:]) and len(header) > 1
            if _is_a_total(cells) and len(header) > 1:
                log.warning("a row of totals is left out", file=str(path), line=line)
            elif any(cells) and cells != header and not is_comment:
                if any(cells[len(header) :]):
                    raise UserError(
                        f"{path}, line {line}: {len(cells)} cells under {len(header)} headings. "
                        f"Put quotes around any text that holds {delimiter!r}."
                    )
                if decimal_commas:
                    cells = [_with_a_point(cell, config, f"{path}, line {line}") for cell in cells]
                row = {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}
                yield "line", line, row, None
            line = reader.line_num + 1
    except csv.Error as error:
        cause = f"a cell is {TOO_LONG}"
        if "field limit" not in str(error):
            cause = 'a quote is not closed, or one inside a cell is not doubled ("")'
        raise UserError(f"{path}, line {line}: {cause}.") from None


def _is_a_total(cells: list[str]) -> bool:
    """A row with words or operators in another cell is a task, even if its first cell says "sum"."""
    is_labelled = bool(cells) and len(cells[0]) < 13 and cells[0].lower().rstrip(":") in _TOTALS
    return is_labelled and not any(re.search(r"[^\W\d_]{2}|\d *[+*?]", cell) for cell in cells[1:])


def _reader(text: str, delimiter: str) -> Any:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    # A tab-separated file often has no quoting at all, so a quote there may be just a character.
    unquoted = delimiter == "\t" and re.search(r'(?m)(^|\t)"[^"\t\n]*"[^"\t\n]', text)
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    if delimiter != "\t":
        text = _unpadded(text, delimiter)
    return csv.reader(
        io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )


def _unpadded(text: str, delimiter: str) -> str:
    """Remove spaces after a closing quote, which the csv module takes for an error."""
    if not re.search(rf'" +({re.escape(delimiter)}|$)', text, re.MULTILINE):
        return text
    cell = rf'((?:^|(?<={re.escape(delimiter)})) *"(?:[^"]|"")*+") *'
    return re.sub(cell, r"\1", text, flags=re.MULTILINE)


def _find_the_header(text: str, config: DataConfig) -> tuple[str, int]:
    """The delimiter and the row that give the most known column names. A title may stand above that row."""
    wanted = [*PROMPT_KEYS, *ANSWER_KEYS, "response", config.prompt_key, config.answer_key]
    known = set(map(plain_name, filter(None, wanted)))
    candidates = []
    for delimiter in _DELIMITERS:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            for row in islice(_reader(text, delimiter), _ROWS_TO_SEARCH):
                rows.append([plain_name(cell) for cell in row if cell.strip(_PADDING)])
        widths = Counter(map(len, rows))
        for index, names in enumerate(rows):
            score = len(known.intersection(names)), widths[len(names)] * (len(names) > 1), bool(names), -index
            candidates.append((score, delimiter, index))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else (",", 0)


def _require_distinct(header: list[str], path: Path) -> None:
    for name, count in Counter(map(plain_name, filter(None, header))).items():
        if count > 1:
            raise UserError(f'{path}: {count} columns are headed "{name}". Rename or remove the others.')


def _with_a_point(cell: str, config: DataConfig, place: str) -> str:
    if not _DECIMAL_COMMA.fullmatch(cell):
        return cell
    if config.decimal_comma is None and _AMBIGUOUS_COMMA.fullmatch(cell):
        raise UserError(f"{place}: {cell} may have a decimal comma or not. Set data.decimal_comma.")
    return cell.replace(".", "").replace(",", ".")

"""Writing answers, one row at a time, to stdout or to a file that appears whole or not at all."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from areal_bus.errors import UserError
from areal_bus.records import JsonObject
from areal_bus.store.files import atomic_path
from areal_bus.store.folder import RunFolder

Write = Callable[[JsonObject], object]
STDOUT = "-"
_OUR_FIELDS = {"lease", "fate", "sequences"}


@contextmanager
def answers_writer(output: str) -> Iterator[Write]:
    """The name's ending chooses the format. A name that will not do is refused on entry."""
    if output == STDOUT:
        yield lambda row: print(json.dumps(row))
        return
    from areal_bus.observe.parquet import ParquetRows, column_names  # pyarrow would slow every other command

    path = Path(output).expanduser()
    if path.suffix.lower() not in (".parquet", ".jsonl"):
        raise UserError(f"{output}: end the name with .parquet or .jsonl, to choose the format.")
    is_parquet = path.suffix.lower() == ".parquet"
    with ExitStack() as stack:
        with _naming_failures(path):
            if path.exists() and not _may_replace(path, column_names if is_parquet else _first_rows_keys):
                raise UserError(f"{path} exists, and is not an earlier export of answers. Name another file.")
            file = stack.enter_context(stack.enter_context(atomic_path(path.resolve())).open("wb"))
            table = stack.enter_context(closing(ParquetRows(file))) if is_parquet else None

        def write(row: JsonObject) -> None:
            with _naming_failures(path):
                table.write(row) if table else file.write(f"{json.dumps(row)}\n".encode())

        yield write
        with _naming_failures(path):
            stack.close()


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{path}: cannot write it: {error.strerror or error}.") from None


def _may_replace(path: Path, fields_of: Callable[[Path], Iterable[str]]) -> bool:
    """Data sets, and a run's own eval.jsonl, have just the names that one would give an export."""
    if not path.is_file():
        return False
    if not path.stat().st_size:
        folder = RunFolder(path.parent)
        return not (folder.holds_a_run() and path in (folder.metrics, folder.evals, folder.history))
    with suppress(ValueError, TypeError):
        return _OUR_FIELDS.issubset(fields_of(path))
    return False


def _first_rows_keys(path: Path) -> list[str]:
    with path.open("rb") as file:
        return list(json.loads(file.readline()))

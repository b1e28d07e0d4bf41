"""The time and memory that reading a Parquet file of images takes: python -m tools.bench.image_rows [ROWS]"""

import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import PIL.Image
import pyarrow
import pyarrow.parquet

_GROUP_ROWS = 100  # as in Hugging Face's files of images
_PEAK = "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
_READ = f"""
import sys
from areal_bus.config.load import default_config
from areal_bus.data.dataset import DataSet
assert DataSet(sys.argv[1], default_config([])).rows_with_images == int(sys.argv[2])
{_PEAK}
"""


def noise() -> bytes:
    PIL.Image.frombytes("RGB", (640, 480), os.urandom(640 * 480 * 3)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def main(rows: int = 10_000) -> None:
    picture = noise()
    with tempfile.TemporaryDirectory() as folder:
        path, writer = Path(folder, "rows.parquet"), None
        for start in range(0, rows, _GROUP_ROWS):
            numbers = range(start, min(start + _GROUP_ROWS, rows))
            # What follows a JPEG's end makes it another file, with the same work to decode it.
            group = [
                {"question": "Why?", "answer": 1, "image": {"bytes": picture + b"%d" % n}} for n in numbers
            ]
            table = pyarrow.Table.from_pylist(group)
            writer = writer or pyarrow.parquet.ParquetWriter(path, table.schema)
            writer.write_table(table)
        assert writer
        writer.close()
        print(f"{rows} images, {path.stat().st_size / 1e9:.2f} GB")
        for name in ("first reading", "second reading"):
            started, command = os.times(), [sys.executable, "-c", _READ, str(path), str(rows)]
            peak_kb = int(subprocess.check_output(command, env=os.environ | {"AREAL_BUS_CACHE": folder}))
            seconds = sum(os.times()[2:4]) - sum(started[2:4])  # of children
            print(f"{name}: {seconds:.1f} s of CPU time, at most {peak_kb / 1e3:.0f} MB resident")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

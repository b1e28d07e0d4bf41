"""Makes this checkout importable from a folder, with what the interpreter lacks, and with no network.

usage: python -m tools.bench.gpu.wheels WHEELS SITE      Then put SITE on PYTHONPATH.
"""

import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.utils import parse_wheel_filename  # transformers brings it
from packaging.version import Version

_MARK = ".made-by-make-gpu"


def is_needed(wheel: Path) -> bool:
    name, version, *_ = parse_wheel_filename(wheel.name)
    try:
        installed = Version(metadata.version(name))
    except metadata.PackageNotFoundError:
        return True
    return installed < version and name not in ("torch", "transformers")


def link_checkout(site: Path) -> None:
    """What an editable install does. That needs a recent setuptools, and a folder that Python scans."""
    settings = tomllib.loads(Path("pyproject.toml").read_text())
    for package, folder in settings["tool"]["setuptools"]["package-dir"].items():
        (site / package).symlink_to(Path(folder).absolute())
    project = settings["project"]
    name, version = project["name"], project["version"]
    (info := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{key} = {value}" for key, value in entries.items()), sep="\n", file=file)


def main(wheels: Path, site: Path) -> None:
    if not (found := sorted(wheels.glob("*.whl"))):
        sys.exit(f"error: {wheels} holds no wheels. `make gpu-wheels WHEELS={wheels}` downloads them.")
    if (site / _MARK).exists():
        shutil.rmtree(site)
    elif site.exists():
        sys.exit(f"error: {site} holds something else. Name a new folder.")
    site.mkdir(parents=True)
    (site / _MARK).touch()
    if needed := [str(wheel) for wheel in found if is_needed(wheel)]:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        if subprocess.run([*pip, "--no-index", "--no-deps", "--target", str(site), *needed]).returncode:
            sys.exit(f"error: cannot install the wheels in {wheels} for Python {sys.version.split()[0]}.")
    link_checkout(site)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))

"""The source files of a user's own code: which they are, and importing them as they once were."""

import ast
import importlib.abc
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_LIBRARIES = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_INSTALLED = [folder.resolve() for folder in (*map(Path, _LIBRARIES), Path(__file__).parent)]


def is_installed(file: Path) -> bool:
    """Whether it belongs to Python, to an installed package or to areal-bus."""
    return any(map(file.resolve().is_relative_to, _INSTALLED))


def package_root(file: Path) -> Path:
    """The folder that holds the file's outermost package, or else the file."""
    root = file.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    return root


def module_file(root: Path, parts: Sequence[str]) -> Path | None:
    base = root.joinpath(*parts)
    return next((file for file in (Path(f"{base}.py"), base / "__init__.py") if file.is_file()), None)


def helpers_of(file: Path) -> list[Path]:
    """The files beside it or in its package that it imports, directly or not. Nothing is run to find them."""
    roots, found = [package_root(file), file.parent], [file]
    for importer in found:
        for helper in () if is_installed(importer) else _imported_files(importer, roots):
            if helper not in found and not is_installed(helper):
                found.append(helper)
    return found[1:]


def imported_so_far() -> list[Path]:
    """This process's modules that are the user's own, wherever they lie."""
    specs = (
        vars(module).get("__spec__") for module in list(sys.modules.values()) if type(module) is ModuleType
    )
    files = (Path(spec.origin) for spec in specs if spec and str(spec.origin).endswith(".py"))
    # The quick test comes first, because torch alone has a thousand modules.
    installed = tuple(f"{folder}/" for folder in _INSTALLED)
    return [file for file in files if not str(file).startswith(installed) and not is_installed(file)]


def _imported_files(importer: Path, roots: list[Path]) -> Iterator[Path]:
    for level, name in _imported_names(importer):
        parts = [part for part in name.split(".") if part]
        if not all(map(str.isidentifier, parts)) or (not level and name in sys.stdlib_module_names):
            continue
        for root in importer.parents[level - 1 : level] if level else roots:
            yield from filter(None, (module_file(root, parts[: end + 1]) for end in range(len(parts))))
    if (package := importer.with_name("__init__.py")).is_file():
        yield package


def _imported_names(file: Path) -> Iterator[tuple[int, str]]:
    """Each with its number of leading dots. A file that cannot be read fails later, with a better message."""
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Import():
                    yield from ((0, alias.name) for alias in node.names)
                case ast.ImportFrom():
                    yield from (
                        (node.level, f"{node.module or ''}.{alias.name}".removesuffix(".*"))
                        for alias in node.names
                    )
                case ast.Call(
                    func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(value=str(name)), *_],
                ):
                    yield len(name) - len(name.lstrip(".")), name


class FrozenSources(importlib.abc.MetaPathFinder):
    """Imports some files from the text that they had, whatever they hold now."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        """`sources` is as `read` gives it."""
        self._sources = sources

    @staticmethod
    def read(files: Sequence[Path]) -> dict[str, str]:
        sources = {}
        for file in files:
            with suppress(OSError, SyntaxError, ValueError):
                sources[str(file.resolve())] = importlib.util.decode_source(file.read_bytes())
        return sources

    def install(self) -> None:
        if self._sources:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if target:  # importlib.reload asks for the file as it is now
            return None
        if found := PathFinder.find_spec(name, path):
            return (self.spec_of(name, Path(found.origin)) if found.origin else None) or found
        removed = (Path(folder, f"{name.rpartition('.')[2]}.py") for folder in path or sys.path)
        return next(filter(None, (self.spec_of(name, file) for file in removed)), None)

    def spec_of(self, name: str, file: Path) -> ModuleSpec | None:
        if (source := self._sources.get(str(file.resolve()))) is None:
            return None
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, str(file), source))


def file_spec(name: str, file: Path) -> ModuleSpec | None:
    """How to import a file by its path, from its frozen text if it has one."""
    frozen = (finder.spec_of(name, file) for finder in sys.meta_path if isinstance(finder, FrozenSources))
    return next(frozen, None) or importlib.util.spec_from_file_location(name, file)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: str) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)

"""An adapter as the model that a run starts from, or that is evaluated.

Its folder has no config.json and may have no tokenizer. So it is presented as a folder of links to its base's
files, with one more link to the adapter. Code that reads settings or a tokenizer needs to know no more, and
code that loads weights asks for the `starting_adapter`.
"""

import json
import shutil
import tempfile
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import xxhash
from huggingface_hub import constants

from areal_bus.errors import UserError
from areal_bus.models import adapters
from areal_bus.models.digests import joint_digest
from areal_bus.models.hub import is_a_commit

_LINK, _BASE = "starting_adapter", "starting_base.json"
_OWN_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template*", "generation_config.json", "*processor_config.json"),
)


class Base(NamedTuple):
    """The model that an adapter is for."""

    name: str  # on the hub, or an absolute path
    revision: str | None
    folder: Path


def starting_adapter(model: Path) -> Path | None:
    """For a folder that `find_model` gave."""
    return (model / _LINK).readlink() if (model / _LINK).is_symlink() else None


def base_of(model: Path, name: str, revision: str | None) -> Base:
    """The base of an adapter that is trained from `model`, which the config calls `name`."""
    if starting_adapter(model):
        name, revision, folder = json.loads((model / _BASE).read_bytes())
        return Base(name, revision, Path(folder))
    if Path(name).expanduser().exists():
        return Base(str(Path(name).expanduser().absolute()), None, model)
    return Base(name, model.name if is_a_commit(model.name) else revision, model)


def own_files(adapter: Path, base: Path) -> list[Path]:
    """The adapter's tokenizer and templates, unless they are only copies of its base's."""
    files = sorted({path for pattern in _OWN_FILES for path in adapter.glob(pattern) if path.is_file()})
    are_copies = all(
        (base / path.name).is_file() and (base / path.name).read_bytes() == path.read_bytes()
        for path in files
    )
    return [] if are_copies else files


def adapter_digest(model: Path) -> bytes:
    """Empty with no starting adapter. The base's name is left out, so that the base may move."""
    if not (adapter := starting_adapter(model)):
        return b""
    settings = adapters.read_settings(adapter) | {"base_model_name_or_path": None, "revision": None}
    weights = adapters.weights_file(adapter)
    return f"{json.dumps(settings, sort_keys=True)} {joint_digest([weights] if weights else [])}".encode()


def with_its_base(
    name: str, folder: Path, find: Callable[[str, str | None], Path], fingerprint: Callable[[Path], str]
) -> Path:
    """`folder` itself if it is a whole model. `find` gives the folder for a name and a revision."""
    if not adapters.is_adapter(folder):
        return folder
    adapters.require_plain_lora(folder)
    settings = adapters.read_settings(folder)
    wanted, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    advice = f"Set base_model_name_or_path in {folder / adapters.SETTINGS} to the model that it was made for."
    if adapters.read_record(folder):
        advice += " If that is in a run's folder, whose files have checksums, edit a copy of the adapter."
    if not wanted or not isinstance(wanted, str):
        raise UserError(f"model {name}: it is a LoRA adapter that names no base. {advice}")
    try:
        found = find(wanted, revision)
    except UserError as error:
        cause = str(error).replace("model_revision", f"revision in {adapters.SETTINGS}")
        raise UserError(
            f"model {name}: it is a LoRA adapter whose base cannot be had. {advice} The cause: {cause}"
        ) from None
    if (found / adapters.SETTINGS).exists():
        raise UserError(
            f"model {name}: it is a LoRA adapter whose base, {wanted}, holds an adapter too. {advice}"
        )
    if (recorded := adapters.read_record(folder).get("base_fingerprint")) and recorded != fingerprint(found):
        raise UserError(
            f"model {name}: it is a LoRA adapter, and the files of its base, {wanted}, are not those that it "
            f"was trained on. {advice} To use it with these all the same, delete its {adapters.RECORD}."
        )
    return _linked(folder.absolute(), base_of(found.absolute(), wanted, revision))


def _linked(adapter: Path, base: Base) -> Path:
    own = {path.name: path for path in own_files(adapter, base.folder)}
    links = {path.name: path for path in sorted(base.folder.iterdir())}
    if "tokenizer_config.json" in own:  # the base's would come before a template within that
        links.pop("chat_template.jinja", None)
    links |= own | {_LINK: adapter}
    name = xxhash.xxh3_128_hexdigest(json.dumps([base, links], default=str).encode())
    try:
        return _write_links(
            Path(constants.HF_ASSETS_CACHE).absolute() / "areal-bus/adapted" / name, links, base
        )
    except OSError:  # the cache is read-only
        return _write_links(Path(_own_scratch().name, name), links, base)


def _write_links(folder: Path, links: dict[str, Path], base: Base) -> Path:
    if folder.exists():
        return folder
    partial = folder.with_name(uuid.uuid4().hex)  # not mkdtemp's, which other users of the cache cannot read
    partial.mkdir(parents=True)
    try:
        (partial / _BASE).write_text(json.dumps(base, default=str))
        for link, target in links.items():
            (partial / link).symlink_to(target)
        partial.rename(folder)
    except OSError:
        shutil.rmtree(partial)
        if not folder.exists():  # or another process has just made it
            raise
    return folder


@cache
def _own_scratch() -> tempfile.TemporaryDirectory[str]:
    """It is removed when this process ends."""
    return tempfile.TemporaryDirectory(prefix="areal-bus-adapted-")

"""Finding the tokenizer of a run. Nothing here downloads."""

from contextlib import suppress
from pathlib import Path

from areal_bus.config.load import read_config
from areal_bus.errors import UserError
from areal_bus.models.source import find_local_model
from areal_bus.observe.speakers import Vocabulary
from areal_bus.rollout.chat import load_tokenizer
from areal_bus.store.folder import RunFolder

# Given a folder with none of these, transformers may make an empty tokenizer that decodes all to nothing.
_VOCABULARY_FILES = "tokenizer.json", "*.model", "*vocab*"


def find_vocabulary(model: str, folder: RunFolder | None) -> Vocabulary:
    """On a machine that lacks the model, tokens are shown as numbers."""
    try:
        return (folder and _own_vocabulary(folder)) or _models_vocabulary(model, folder)
    except UserError:
        return Vocabulary.of_numbers()


def require_vocabulary(folder: RunFolder, tokenizer: str | Path | None = None) -> Vocabulary:
    if tokenizer:
        return _vocabulary_in(Path(tokenizer).expanduser())
    try:
        return _own_vocabulary(folder) or _models_vocabulary(read_config(folder.config).model, folder)
    except UserError as error:
        raise UserError(
            f"text needs the model's tokenizer. {folder.path} has none in final/ or weights/, and the "
            f"model's own cannot be had. Name a folder that has it with --tokenizer. The cause: {error}"
        ) from None


def _own_vocabulary(folder: RunFolder) -> Vocabulary | None:
    for path in (folder.final, *reversed(folder.numbered("weights").values())):
        with suppress(UserError):  # a live run prunes as we read
            return _vocabulary_in(path)
    return None


def _models_vocabulary(model: str, folder: RunFolder | None) -> Vocabulary:
    commit = folder.info().model_commit if folder else None
    return Vocabulary.of(load_tokenizer(find_local_model(model, commit)))


def _vocabulary_in(path: Path) -> Vocabulary:
    if not any(any(path.glob(pattern)) for pattern in _VOCABULARY_FILES):
        raise UserError(f"{path} is not a folder with a tokenizer's files, such as tokenizer.json.")
    return Vocabulary.of(load_tokenizer(path))

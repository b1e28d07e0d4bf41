"""Finding the tokenizer of a run."""

from areal_bus.errors import UserError
from areal_bus.models.source import find_local_model
from areal_bus.observe.speakers import Vocabulary
from areal_bus.rollout.chat import load_tokenizer
from areal_bus.store.folder import RunFolder


def find_vocabulary(model: str, folder: RunFolder | None) -> Vocabulary:
    """It downloads nothing. On a machine that lacks the model, tokens are shown as numbers."""
    try:
        if folder and folder.final.exists():
            return Vocabulary.of(load_tokenizer(folder.final))
        commit = folder.info().model_commit if folder else None
        return Vocabulary.of(load_tokenizer(find_local_model(model, commit)))
    except UserError:
        return Vocabulary.of_numbers()

"""Master weights and Adam's state, in torch's distributed checkpoint format."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load as load_state
from torch.distributed.checkpoint.state_dict_saver import save as save_state

from areal_bus.errors import RunFailed
from areal_bus.learning.checkpoint_writer import SmallFileWriter
from areal_bus.learning.ranks import Ranks
from areal_bus.store.checkpoints import METADATA, verify_checkpoint, write_header
from areal_bus.store.damage import record_files

Trained = dict[str, nn.Parameter]  # frozen weights come from the model's own folder

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # true of any one-rank run


def write(state: dict[str, Any], target: Path, step: int, ranks: Ranks) -> str | None:
    """Each rank writes its own shards. Any number of ranks can load them."""
    target.mkdir(parents=True, exist_ok=True)
    writer = SmallFileWriter(target)
    writer.fs.mkdir = lambda path: None  # type: ignore[method-assign]  # it would remake a run folder that has gone
    try:
        save_state(state, storage_writer=writer, process_group=ranks.writing)
    except CheckpointException as error:
        raise _cause(error) from None
    own = [*target.glob(f"__{ranks.rank}_*"), *([target / METADATA] if ranks.is_leader else [])]
    records = [record_files(target, own)] * ranks.count
    if ranks.count > 1:
        dist.all_gather_object(records, records[0], group=ranks.writing)
    files = {name: record for of_a_rank in records for name, record in of_a_rank.items()}
    return write_header(target, step, files) if ranks.is_leader else None


def restore(trained: Trained, optimizer: torch.optim.Optimizer, source: Path, ranks: Ranks) -> None:
    """In place. The optimizer's settings are not stored, so a resumed run takes them from its config."""
    verify_checkpoint(source, share=slice(ranks.rank, None, ranks.count))
    ranks.sum([0])  # no rank loads before all have verified their shares
    try:
        load_state(state_of(_as_stored(trained, source), optimizer), checkpoint_id=source)
    except (OSError, ValueError, CheckpointException) as error:
        raise RunFailed(
            f"{source}: cannot load the checkpoint: {_cause(error)}. If it is damaged, move it away, and use "
            "`areal-bus repair` on the run."
        ) from None


def state_of(trained: Trained, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {
        "model": {name: weight.detach() for name, weight in trained.items()},
        "optimizer": {name: optimizer.state[weight] for name, weight in trained.items()},
    }


def _as_stored(trained: Trained, source: Path) -> Trained:
    """Earlier releases loaded only the text model of some multimodal ones, so its names lack a part.

    What a checkpoint holds beyond `trained`, such as a tower that is frozen now, is not read.
    """
    stored = FileSystemReader(source).read_metadata().state_dict_metadata

    def stored_name(name: str) -> str:
        earlier = name.replace("language_model.", "", 1)
        return earlier if f"model.{name}" not in stored and f"model.{earlier}" in stored else name

    return {stored_name(name): weight for name, weight in trained.items()}


def _cause(error: BaseException) -> BaseException:
    """CheckpointException is not an Exception, so it would slip past ordinary handlers."""
    return next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error

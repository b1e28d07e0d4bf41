"""Master weights and Adam's state, in torch's distributed checkpoint format."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load as load_state
from torch.distributed.checkpoint.state_dict_saver import save as save_state

from areal_bus.errors import RunFailed
from areal_bus.learning.ranks import Ranks
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import require_format

FORMAT = 1
_HEADER = "checkpoint.json"
Trained = dict[str, nn.Parameter]  # frozen weights come from the model's own folder

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # true of any one-rank run


def write(state: dict[str, Any], target: Path, step: int, ranks: Ranks) -> str | None:
    """Each rank writes its own shards. Any number of ranks can load them."""
    try:
        save_state(state, checkpoint_id=target, process_group=ranks.writing)
    except CheckpointException as error:
        raise _cause(error) from None
    if ranks.is_leader:
        write_atomically(target / _HEADER, json.dumps({"format": FORMAT, "step": step}))
    return None


def restore(trained: Trained, optimizer: torch.optim.Optimizer, source: Path, ranks: Ranks) -> None:
    """In place. The optimizer's settings are not stored, so a resumed run takes them from its config."""
    try:
        require_format(json.loads((source / _HEADER).read_text())["format"], FORMAT, source)
        load_state(state_of(trained, optimizer), checkpoint_id=source)
    except (OSError, ValueError, CheckpointException) as error:
        raise RunFailed(f"{source}: cannot load the checkpoint: {_cause(error)}") from None


def state_of(trained: Trained, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {
        "model": {name: weight.detach() for name, weight in trained.items()},
        "optimizer": {name: optimizer.state[weight] for name, weight in trained.items()},
    }


def _cause(error: BaseException) -> BaseException:
    """CheckpointException is not an Exception, so it would slip past ordinary handlers."""
    return next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error

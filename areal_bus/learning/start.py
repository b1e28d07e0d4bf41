"""Loading a rank's learner, at the step that its team starts from."""

from collections.abc import Callable
from pathlib import Path

import structlog

from areal_bus.bus.link import Link
from areal_bus.events import Formation
from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import Ranks
from areal_bus.learning.threads import require_the_run_folder
from areal_bus.models.precision import precision_for_run
from areal_bus.models.source import context_tokens, matching_model
from areal_bus.store.folder import RunFolder

log = structlog.get_logger()


def start_learner(
    link: Link, model: Path, place: Formation, ranks: Ranks, on_progress: Callable[[], None]
) -> Learner:
    folder = RunFolder(link.config.output)
    config = link.config.model_copy(update={"dtype": precision_for_run(link.config.dtype, folder)})
    learner = Learner(config, model, link.on_gpu, ranks, on_progress)
    # Again, in case its files were replaced during the load.
    matching_model(config.model, link.welcome.model_fingerprint, link.welcome.model_commit)
    if link.on_gpu:
        learner.reserve_memory(context_tokens(config, model))
    if place.checkpoint:
        learner.restore(folder.checkpoint(place.checkpoint))
        learner.require_sound(place.checkpoint, with_optimizer=True)  # earlier releases did not check
    elif ranks.broadcast([not folder.weights(0).exists()])[0]:
        require_the_run_folder(link)
        learner.publish(folder.staged(place.incarnation, folder.weights(0)), 0)
        if ranks.is_leader:
            folder.promote(place.incarnation, folder.weights(0))  # it is the same after any restart
    log.info(
        "model loaded",
        version=place.checkpoint,
        rank=ranks.rank,
        device=link.device,
        dtype=learner.precision,
        kernels=", ".join(learner.kernels) or "plain",
    )
    return learner

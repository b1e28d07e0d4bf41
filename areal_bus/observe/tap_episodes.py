"""Episodes reach the tap as token ids, because the controller has no tokenizer. Here they become text."""

from collections.abc import AsyncIterator

from areal_bus.bus.keys import read_key
from areal_bus.bus.queries import ask
from areal_bus.bus.sockets import Sockets
from areal_bus.bus.summaries import abridged
from areal_bus.config.load import read_config
from areal_bus.config.schema import Config
from areal_bus.errors import RunFailed
from areal_bus.events import AskConfig, Settings, Summary
from areal_bus.observe.speakers import Vocabulary
from areal_bus.observe.status import Target
from areal_bus.observe.turn_lines import group_lines
from areal_bus.observe.vocabularies import find_vocabulary
from areal_bus.system.threads import in_thread


async def with_conversations(events: AsyncIterator[Summary], target: Target) -> AsyncIterator[Summary]:
    """So a recording holds text, and plays without the model."""
    model = await _model_of(target)
    vocabulary: Vocabulary | None = None
    async for summary in events:
        if not summary.group:
            yield summary
            continue
        if vocabulary is None:  # it takes seconds, and most runs never need it
            vocabulary = await in_thread(find_vocabulary, model, target.folder)
        lines = [*group_lines(summary.group, vocabulary, abridge=abridged), *filter(None, [summary.text])]
        yield summary.model_copy(update={"group": None, "text": "\n".join(lines)})


async def _model_of(target: Target) -> str:
    if target.folder:
        return read_config(target.folder.config).model
    try:
        with Sockets(read_key()) as sockets:
            reply = (await ask(sockets, target.address, AskConfig())).event
    except TimeoutError:
        raise RunFailed(f"no controller answers at {target.address}.") from None
    assert isinstance(reply, Settings)
    return Config.model_validate_json(reply.config_json).model

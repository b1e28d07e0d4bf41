"""Resuming a run that trains on a mix. Sources may join and leave, but each must keep its tasks."""

from collections.abc import Iterator

from areal_bus.config.schema import Config
from areal_bus.data.dataset import TaskSource
from areal_bus.data.mix import Mix
from areal_bus.errors import UserError
from areal_bus.store.data_record import DataRecord, SourceRecord

_FIXED_FOR_A_SOURCE = ("shuffle", "prompt_key", "answer_key")


def source_records(tasks: TaskSource) -> dict[str, SourceRecord]:
    sources = tasks.sources if isinstance(tasks, Mix) else {}
    return {
        name: SourceRecord(fingerprint=source.fingerprint, left_out=source.left_out)
        for name, source in sources.items()
    }


def require_the_same_sources(record: DataRecord, tasks: TaskSource, output: str) -> None:
    """The ledger says which rows a source has given, which means nothing once its rows are others."""
    for name, now in source_records(tasks).items():
        if (then := record.sources.get(name, now)) != now:
            how = "other rows" if then.fingerprint != now.fingerprint else "other rows skipped"
            raise UserError(
                f"{output} holds a run whose data.train.{name} had {how}. Go back to what it had, give the "
                "source a new name to start it from its first epoch, or set output to a new folder."
            )


def forbidden_source_changes(former: Config, config: Config) -> Iterator[str]:
    for name in filter(former.data.mix.__contains__, config.data.mix):
        then, now = former.for_source(name).data, config.for_source(name).data
        own = set().union(*former.data.settings_of(name).values(), *config.data.settings_of(name).values())
        for key in _FIXED_FOR_A_SOURCE:
            if key in own and getattr(then, key) != getattr(now, key):
                yield f"data.train.{name}.{key}"

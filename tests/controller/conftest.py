import logging

import pytest
import structlog

from areal_bus.controller import coordinator, ledger


@pytest.fixture(autouse=True, scope="module")
def without_syncs_or_logs():
    """Only processes crash here, never the machine, so nothing need reach the disk itself."""
    quiet = structlog.wrap_logger(None, wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda _: None)
        patch.setattr(ledger, "_PRAGMAS", ("synchronous = OFF", *ledger._PRAGMAS, "synchronous = OFF"))
        patch.setattr(coordinator, "log", quiet)
        yield

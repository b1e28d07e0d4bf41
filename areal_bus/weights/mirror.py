"""A generator's own copies of recent versions, for when it cannot read the run folder."""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import structlog

from areal_bus.bus.link import Link
from areal_bus.bus.sockets import Address
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import FindWeights, WeightsAt
from areal_bus.store.files import remove
from areal_bus.store.owned import owned, owner_is_alive
from areal_bus.store.space import naming_a_full_disk
from areal_bus.system.threads import SerialThread
from areal_bus.weights.download import Download, Weights
from areal_bus.weights.manifest import BadWeights, verify
from areal_bus.weights.server import WeightServer

log = structlog.get_logger()
_MAX_BAD_COPIES = 5  # of one version, before the generator gives up
_PREFIX = "areal-bus-weights-"


class Mirror:
    """Keeps the newest version, the one before as a base for deltas, and any that a peer is reading."""

    def __init__(self, link: Link, home: Path) -> None:
        self.pulled_bytes = 0
        self.server = WeightServer(link, lambda version: home / str(version))
        self.serves_at = self.server.address
        self._link = link
        self._home = home
        self._thread = SerialThread("downloads")
        self._held: list[Weights] = []
        self._requests = itertools.count()

    @property
    def holds(self) -> int | None:
        return self._held[-1].policy.version if self._held else None

    async def run(self) -> NoReturn:
        await self.server.run()

    async def fetch(self) -> Weights:
        """Download the version that the controller names once a source is free to serve it."""
        self.pulled_bytes = 0
        failed: list[str] = []
        bad_copies = 0
        while True:
            found = await self._link.request(FindWeights(key=f"weights/{next(self._requests)}", avoid=failed))
            assert isinstance(found, WeightsAt)
            base = self._held[-1] if self._held and self._link.config.weights.deltas else None
            try:
                with naming_a_full_disk(self._home.parent):
                    weights = await self._copy(found, base)
                break
            except (TimeoutError, BadWeights) as error:
                reason = str(error) or "it fell silent."
                log.warning("pulling weights failed", holder=found.holder, reason=reason)
                failed = [*{*failed, found.holder}]
                bad_copies += isinstance(error, BadWeights)
                if bad_copies == _MAX_BAD_COPIES:
                    raise RunFailed(f"cannot get version {found.policy.version}: {reason}") from None
        self._held.append(weights)
        self._link.send_heartbeat()  # so that others may pull from us during our swap
        await self._prune()
        return weights

    async def _copy(self, found: WeightsAt, base: Weights | None) -> Weights:
        version, source = found.policy.version, Address.parse(found.address)
        if source.is_loopback:
            source = self._link.address.at(source.port)
        partial = Weights(found.policy, self._home / "partial")
        if not await self._thread(self._link_to_a_neighbours_copy, partial):
            try:
                await self._download(partial, source, base)
            except BadWeights as error:
                if not base:
                    raise
                log.warning("a delta did not match; pulling the full version", reason=str(error))
                await self._download(partial, source, None)
        return Weights(found.policy, partial.folder.rename(self._home / str(version)))

    async def _download(self, partial: Weights, source: Address, base: Weights | None) -> None:
        await self._thread(_make_empty, partial.folder)
        download = Download(self._link, self._thread, partial, base)
        try:
            await download.run(source)
        finally:
            self.pulled_bytes += download.received_bytes

    def _link_to_a_neighbours_copy(self, partial: Weights) -> bool:
        """Hard-link the files of another generator on this machine, if one has this version."""
        for copy in self._home.parent.glob(f"{_PREFIX}{self._link.run}-*/{partial.policy.version}"):
            with suppress(OSError, BadWeights):
                _make_empty(partial.folder)
                for path in copy.iterdir():
                    os.link(path, partial.folder / path.name)
                verify(partial.folder, partial.policy.checksum)
                return True
        return False

    async def _prune(self) -> None:
        recent = time.monotonic() - self._link.config.bus.lease_s
        for old in self._held[:-2]:
            if self.server.read_at.get(old.policy.version, recent) <= recent:
                self._held.remove(old)
                await self._thread(remove, old.folder)


@contextmanager
def mirror_home(cache: str | None, run: str) -> Iterator[Path]:
    """A folder for this process. Those that killed processes of this machine left are removed."""
    root = Path(os.path.expandvars(cache or tempfile.gettempdir())).expanduser()
    try:
        root.mkdir(parents=True, exist_ok=True)
        home = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{run}-", dir=root))
    except OSError as error:
        raise UserError(f"weights.cache {root}: cannot write there: {error.strerror}.") from None
    for lock in root.glob(f"{_PREFIX}*/lock"):
        with suppress(OSError):
            if owner_is_alive(lock) is False:
                shutil.rmtree(lock.parent)
    try:
        with owned(home / "lock"):
            yield home
    finally:
        shutil.rmtree(home, ignore_errors=True)


def _make_empty(folder: Path) -> None:
    remove(folder)
    folder.mkdir()

"""Where a generator gets each version: the run folder, or the network."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from areal_bus.bus.link import Link
from areal_bus.errors import UserError
from areal_bus.store.damage import repair_advice
from areal_bus.store.folder import RunFolder
from areal_bus.system.threads import for_ever, in_thread
from areal_bus.weights.download import Weights
from areal_bus.weights.manifest import BadWeights, verify
from areal_bus.weights.mirror import Mirror, mirror_home


class SharedDisk:
    """Reads versions in the run folder, so it downloads nothing and has nothing to pass on."""

    pulled_bytes = 0
    serves_at = holds = None

    def __init__(self, link: Link) -> None:
        self._link = link

    async def run(self) -> NoReturn:
        await for_ever()

    async def fetch(self) -> Weights:
        """The announced version, verified."""
        link = self._link
        policy = await link.policy()
        folder = RunFolder(link.config.output).weights(policy.version)
        try:
            await in_thread(verify, folder, policy.checksum)
        except BadWeights as error:
            if await link.policy() == policy:
                raise BadWeights(f"{error} {repair_advice(link.config.output)}") from None
            return await self.fetch()  # it was pruned while the controller thought this generator was dead
        return Weights(policy, folder)


WeightFetcher = SharedDisk | Mirror


@contextmanager
def open_fetcher(link: Link) -> Iterator[WeightFetcher]:
    settings = link.config.weights
    if settings.transport != "network" and link.sees_the_run_folder:
        yield SharedDisk(link)
    elif settings.transport == "disk":
        raise UserError(f"weights.transport is disk, but {link.config.output} is not visible here. Use auto.")
    else:
        with mirror_home(settings.cache, link.run) as home:
            yield Mirror(link, home)

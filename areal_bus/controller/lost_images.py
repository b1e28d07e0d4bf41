"""For `areal-bus repair`: the images that stored groups refer to, and that are missing or damaged."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from areal_bus.config.schema import Config
from areal_bus.data.dataset import DataSet
from areal_bus.errors import UserError
from areal_bus.images import Image
from areal_bus.store.damage import Damaged
from areal_bus.store.folder import RunFolder
from areal_bus.store.kept_images import digests_in, files_of_groups, read_image


def lost_images(folder: RunFolder) -> dict[str, Damaged]:
    lost = {}
    for digest in sorted(set().union(*map(digests_in, files_of_groups(folder)))):
        try:
            read_image(folder, digest)
        except Damaged as damage:
            lost[digest] = damage
    return lost


def found_in_the_data(digests: Iterable[str], config: Config) -> Iterator[Image]:
    """A set that can no longer be read has none."""
    data, wanted = config.data, set(digests)
    sets = [(paths, name, False) for name, paths in data.train_sets.items()]
    sets += [(paths, data.source_of_eval_set(name), True) for name, paths in data.eval_sets.items()]
    for paths, source, held_out in sets:
        if wanted:
            with suppress(UserError):
                tasks = DataSet(paths, config.for_source(source), held_out)
                for image in filter(None, map(tasks.image, sorted(wanted))):
                    wanted.remove(image.digest)
                    yield image

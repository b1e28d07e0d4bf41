"""Damaging one file of a stopped run, and then doing what the messages say."""

import itertools
import random

WAYS = ("flip a bit", "cut in half", "empty", "remove", "zero a block")


def contents(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def kind_of(folder, path):
    """Such as `weights/*/config.json`."""
    parts = path.relative_to(folder).parts
    return "/".join("*" if part.partition(".")[0].isdigit() else part for part in parts)


def choose(folder, chance: random.Random, kind=None):
    """Each kind of file is as likely as any other, and so is the newest of a kind as all the rest."""
    files = [path for path in contents(folder) if not {"set-aside", "staging"} & {*path.parts}]
    kinds = {
        key: list(paths)
        for key, paths in itertools.groupby(
            sorted(files, key=lambda path: kind_of(folder, path)), lambda path: kind_of(folder, path)
        )
    }
    paths = kinds[kind or chance.choice(sorted(kinds))]
    newest = max(
        paths, key=lambda path: [int(part) for part in path.with_suffix("").parts[-2:] if part.isdigit()]
    )
    return chance.choice([newest, chance.choice(paths)])


def damage(path, way, chance: random.Random):
    data = bytearray(path.read_bytes())
    if way == "remove":
        path.unlink()
        return
    if not data:
        data = bytearray(b"?")
    elif way == "flip a bit":
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    elif way == "zero a block":
        start = chance.randrange(len(data))
        data[start : start + 512] = bytes(len(data[start : start + 512]))
    else:
        del data[len(data) // 2 if way == "cut in half" else 0 :]
    path.write_bytes(data)


def lasting(files):
    """Without the files that every command may write."""
    return {
        path: data
        for path, data in files.items()
        if "logs" not in path.parts and path.name != "controller.lock"
    }


def require_nothing_deleted(before, folder):
    """Whatever a repair removed or replaced is somewhere in the folder still."""
    after = set(contents(folder).values())
    lost = [path for path, data in lasting(before).items() if data not in after]
    assert not lost, f"the repair deleted {lost}"

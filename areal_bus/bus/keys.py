"""The one secret that all of a user's processes share."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from areal_bus.errors import UserError


@dataclass(frozen=True)
class Key:
    """A CURVE key pair, in Z85. Both ends of a connection use the same pair."""

    public: bytes = field(repr=False)
    secret: bytes = field(repr=False)


def config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "areal-bus"


def key_file() -> Path:
    return Path(os.environ.get("AREAL_BUS_KEY_FILE") or config_folder() / "key").expanduser()


def read_key() -> Key:
    path = key_file()
    try:
        secret = path.read_bytes().strip()
        exposed = path.stat().st_mode & 0o077
    except OSError as error:
        raise UserError(
            f"{path}: cannot read the bus key: {error.strerror}. Copy it from the controller's machine, "
            "or name it in AREAL_BUS_KEY_FILE."
        ) from None
    if len(secret) != 40 or not set(secret) <= set(z85.Z85CHARS):
        raise UserError(f"{path}: not a bus key. Copy the controller's, or delete it to have a new one made.")
    if exposed:
        raise UserError(f"{path}: other users can reach the bus key. Run: chmod 600 {path}")
    return Key(zmq.curve_public(secret), secret)


def ensure_key() -> Key:
    """For controllers and launchers only: a worker that made its own would be locked out."""
    path = key_file()
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with tempfile.NamedTemporaryFile(dir=path.parent) as partial:
                partial.write(zmq.curve_keypair()[1] + b"\n")
                partial.flush()
                # Linking fails if another controller was first, so both end up with one key.
                with suppress(FileExistsError):
                    os.link(partial.name, path)
        except OSError as error:
            raise UserError(
                f"{path}: cannot write the bus key: {error.strerror}. Set AREAL_BUS_KEY_FILE."
            ) from None
    return read_key()

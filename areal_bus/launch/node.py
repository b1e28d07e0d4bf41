"""What a launcher runs on a node, inside `cluster.wrap`: checks of what the roles there will need."""

import hashlib
import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from areal_bus.bus.keys import key_file, read_key
from areal_bus.config.schema import SandboxConfig
from areal_bus.errors import UserError
from areal_bus.sandbox.client import Sandbox
from areal_bus.system.network import address_on

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def key_digest() -> str:
    return hashlib.sha256(read_key().secret).hexdigest()[:16]


def require_a_sandbox(config: SandboxConfig) -> None:
    sandbox = Sandbox(config)
    try:
        sandbox.start()
    finally:
        sandbox.close()


@app.command()
def check(
    key: Annotated[str | None, typer.Option(help="The digest of the launcher's key.")] = None,
    folder: Annotated[Path | None, typer.Option(help="This launch's folder, in the run folder.")] = None,
    sandbox: Annotated[str | None, typer.Option(help="The sandbox's settings, as JSON.")] = None,
    network: str | None = None,
) -> None:
    if folder and not os.access(folder, os.W_OK):
        verb = "write to" if os.access(folder, os.F_OK) else "see"
        raise UserError(
            f"cannot {verb} the run folder {folder.parents[1]}. "
            "Set output to a disk that the nodes share, and mount it in any container."
        )
    if not os.access(key_file(), os.F_OK):
        raise UserError(
            f"cannot see the bus key {key_file()}. Copy it there from the machine that you launch from, or "
            "launch with AREAL_BUS_KEY_FILE naming a file on a disk that the nodes share."
        )
    ours = key_digest()
    if key and ours != key:
        raise UserError(
            f"{key_file()} is not the key of the machine that you launch from. Copy that one there."
        )
    if network:
        address_on(network)
    if sandbox:
        require_a_sandbox(SandboxConfig.model_validate_json(sandbox))


@app.command()
def address(network: str) -> None:
    print(address_on(network))


if __name__ == "__main__":
    try:
        app(standalone_mode=False)
    except UserError as error:
        print(f"error: node {socket.gethostname()}: {error}", file=sys.stderr, flush=True)
        os._exit(error.exit_status)
    sys.stdout.flush()

"""Which of this machine's addresses another machine can reach."""

import socket
from ipaddress import IPv4Address, IPv4Network

import psutil

from areal_bus.errors import UserError


def is_loopback(host: str) -> bool:
    return host.startswith("127.")


def address_towards(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # sends nothing: it only asks for the route
        return str(probe.getsockname()[0])


def interface_towards(host: str) -> str:
    ours = address_towards(host)
    return next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(entry.address == ours for entry in addresses)
    )


def as_subnet(network: str) -> IPv4Network | None:
    """None for the name of an interface. One address is a subnet of one."""
    try:
        return IPv4Network(network, strict=False)
    except ValueError:
        return None


def address_on(network: str) -> str:
    """This machine's address on an interface, such as ib0, or in a subnet, such as 10.1.0.0/16."""
    subnet = as_subnet(network)
    ours = [
        (name, entry.address)
        for name, addresses in psutil.net_if_addrs().items()
        for entry in addresses
        if entry.family == socket.AF_INET
    ]
    for name, address in ours:
        if IPv4Address(address) in subnet if subnet else name == network:
            return address
    choices = ", ".join(f"{name} ({address})" for name, address in ours)
    raise UserError(f"cluster.network is {network}, but the IPv4 networks here are {choices}.")

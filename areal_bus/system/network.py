"""Which of this machine's addresses another machine can reach."""

import socket

import psutil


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

"""How many workers the controller's limit on open files has room for."""

import resource
from contextlib import suppress

FILES_PER_WORKER = 4  # its three connections, and one for a query of its own or of its supervisor
OWN_FILES = 96  # the ledger, the run folder's files, listening sockets, trackers and taps
AMPLE_FILES = 1 << 14  # no crowd of workers uses this many up
_MOST_FILES = 1 << 16  # the hard limit may be infinite


def raise_file_limit() -> int:
    """Raise this process's soft limit as far as the hard one allows, and return it."""
    soft, hard = (
        _MOST_FILES if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    for wanted in (min(hard, _MOST_FILES), min(hard, 10240)):  # macOS may refuse more than the second
        with suppress(ValueError, OSError):
            if wanted > soft:
                resource.setrlimit(
                    resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
                )
                return wanted
    return soft


def most_workers(file_limit: int) -> int:
    return max((file_limit - OWN_FILES) // FILES_PER_WORKER, 0)


def too_few_files(file_limit: int, workers: int) -> str:
    return (
        f"the controller's hard limit on open files (ulimit -Hn) is {file_limit}, which has room for "
        f"{most_workers(file_limit)} workers. For {workers}, raise it to at least "
        f"{OWN_FILES + FILES_PER_WORKER * workers}, with nofile in /etc/security/limits.conf, systemd's "
        "LimitNOFILE or Docker's --ulimit nofile"
    )

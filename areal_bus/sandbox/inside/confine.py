"""Restricting a process irreversibly. Landlock limits what it may read, and seccomp its system calls."""

import ctypes
import errno
import math
import os
import resource
import signal
import stat
import struct
import sys
import sysconfig
from pathlib import Path
from typing import Any

# No sockets, no new processes or threads, no signals to others, and nothing that changes a file.
_HARMLESS_CALLS = """
    read readv pread64 write writev close lseek dup dup2 dup3 getdents64 getcwd
    fstat newfstatat stat lstat statx access faccessat faccessat2 readlink readlinkat
    brk mmap munmap mremap mprotect madvise futex sched_yield sched_getaffinity
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack alarm setitimer getitimer restart_syscall
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage
    poll ppoll select pselect6 getrandom getpid gettid getuid geteuid getgid getegid uname exit exit_group
""".split()  # noqa: SIM905
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
_AT_MOST, _EQUALS, _MASKED_EQUALS = 3, 4, 7
_F_GETFL, _F_DUPFD_CLOEXEC = 3, 1030
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ALL_FILE_ACCESS, _READ_FILE, _READ_FOLDER = (1 << 13) - 1, 1 << 2, 1 << 3
_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_STACK_BYTES = 120 << 20

_libc = ctypes.CDLL(None, use_errno=True)


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("how", ctypes.c_int),
        ("a", ctypes.c_uint64),
        ("b", ctypes.c_uint64),
    )


def readable_paths() -> list[str]:
    """What Python needs. Not sys.prefix, which may be somebody's project or all of /usr."""
    python = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    system = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/dev/null", "/dev/urandom"]
    return [
        path for path in dict.fromkeys([f"{sys.base_prefix}/lib", *python, *system]) if Path(path).exists()
    ]


class Confinement:
    """Prepared once, and entered by each new process."""

    def __init__(self, kind: str, timeout_s: float, memory_mb: int) -> None:
        self._limits = {
            resource.RLIMIT_CPU: math.ceil(timeout_s),
            resource.RLIMIT_AS: memory_mb << 20,
            resource.RLIMIT_STACK: _STACK_BYTES,
            resource.RLIMIT_FSIZE: 0,
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_NOFILE: 64,
        }
        self._ruleset = _landlock_ruleset() if kind == "landlock" else None
        self._filter = _seccomp_filter() if kind != "none" else None

    def restrict_files(self) -> None:
        if sys.platform == "linux":
            _checked(_libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))
            _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        if self._ruleset is not None:
            _checked(_libc.syscall(_RESTRICT_SELF, self._ruleset, 0))

    def restrict_the_rest(self) -> None:
        for name, wanted in self._limits.items():
            hard = resource.getrlimit(name)[1]
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(name, (limit, limit))
        if self._filter:
            # Drop all capabilities, in case this process runs as root.
            _checked(_libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))
            library, context = self._filter
            if failure := library.seccomp_load(context):
                raise OSError(-failure, os.strerror(-failure))


def _landlock_ruleset() -> int:
    ruleset = _checked(
        _libc.syscall(_CREATE_RULESET, struct.pack("Q", _ALL_FILE_ACCESS), ctypes.c_size_t(8), 0)
    )
    for path in readable_paths():
        place = os.open(path, os.O_PATH)
        access = _READ_FILE | (_READ_FOLDER if stat.S_ISDIR(os.fstat(place).st_mode) else 0)
        _checked(_libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", access, place), 0))
        os.close(place)
    return ruleset


def _seccomp_filter() -> tuple[Any, ctypes.c_void_p]:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_REFUSE))
    rules: list[tuple[str, _Comparison | None]] = [(name, None) for name in _HARMLESS_CALLS]
    rules += [
        ("openat", _Comparison(2, _MASKED_EQUALS, os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0)),
        ("fcntl", _Comparison(1, _AT_MOST, _F_GETFL, 0)),  # later commands can send signals
        ("fcntl", _Comparison(1, _EQUALS, _F_DUPFD_CLOEXEC, 0)),
        ("prlimit64", _Comparison(2, _EQUALS, 0, 0)),  # reading a limit, not setting one
    ]
    for name, condition in rules:
        number = library.seccomp_syscall_resolve_name(name.encode())
        if number >= 0:  # architectures differ in which calls they have
            comparisons = (1, ctypes.byref(condition)) if condition else (0, None)
            if failure := library.seccomp_rule_add_array(context, _ALLOW, number, *comparisons):
                raise OSError(-failure, os.strerror(-failure))
    return library, context


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

"""Whether /proc can be trusted."""

import os
import sys
from pathlib import Path


def proc_is_ours() -> bool:
    """Not after `unshare --pid` without `--mount-proc`. Our ids are then other processes' in /proc."""
    ours = Path("/proc/self")
    return sys.platform != "linux" or (ours.is_symlink() and ours.readlink().name == str(os.getpid()))

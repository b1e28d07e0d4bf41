#!/usr/bin/env python3
"""Start a run through tmux or SLURM. The same as `areal-bus launch`."""

import sys

from areal_bus.cli.app import main

if __name__ == "__main__":
    main(["launch", *sys.argv[1:]])

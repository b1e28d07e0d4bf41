#!/usr/bin/env python3
"""Print a live run's events, or a recording's. The same as `areal-bus tap`."""

import sys

from areal_bus.cli.app import main

if __name__ == "__main__":
    main(["tap", *sys.argv[1:]])

"""This machine: its processes, signals, devices, network addresses and threads."""

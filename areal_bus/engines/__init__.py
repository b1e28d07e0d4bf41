"""Interruptible generation.

Each file NAME_engine.py in this folder is a value of `generator.engine`. It defines `create`, which takes the
arguments that load.py passes, and returns an `Engine` (see protocol.py).
"""

"""The workflows of openenv.yaml and verifiers.yaml."""

from pathlib import Path

from areal_bus import OpenEnv, Verifiers

HERE = Path(__file__).parent
guessing = OpenEnv(f"{HERE}/guessing_server.py:app")
capitals = Verifiers(HERE / "capitals_taskset.py")

"""Train from a script. Run it from the repository's root; any arguments are settings, such as seed=1."""

import sys

from reward import number_and_unit

import areal_bus

if __name__ == "__main__":
    settings = ["output=runs/from_python", *sys.argv[1:]]
    result = areal_bus.train("examples/units.yaml", settings, reward=number_and_unit)
    for row in result.metrics:
        print(f"step {row['step']}: mean reward {row['reward_mean']:.3f}")
    print(f"model: {result.model}")

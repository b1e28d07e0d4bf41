"""What a run that has diverged tells its user."""

from shlex import quote

from areal_bus.config.schema import TrainConfig

_LARGEST_LIKELY_LR = 0.1  # more is probably a slip, such as 1e6 for 1e-6, and a third of it would not help


def diverged(reason: str, output: str, step: int, lr: float) -> str:
    """`step` is that of the newest checkpoint from before the trouble, or 0 for the initial model."""
    lower = lr / 3 if lr <= _LARGEST_LIKELY_LR else TrainConfig().lr
    branch = f"{output}-from-{step}"
    return (
        f"it has diverged: {reason.rstrip('.')}.\n"
        f"To go back to step {step} and train with a lower learning rate:\n"
        f"  areal-bus branch {quote(output)} {quote(branch)} --step {step}\n"
        f"  areal-bus train {quote(f'{branch}/config.yaml')} train.lr={lower:.2g}"
    )

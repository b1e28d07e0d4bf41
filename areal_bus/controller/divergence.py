"""What a run that has diverged tells its user."""

from shlex import quote


def diverged(reason: str, output: str, step: int, lr: float) -> str:
    """`step` is that of the newest checkpoint from before the trouble, or 0 for the initial model."""
    branch = f"{output}-from-{step}"
    return (
        f"it has diverged: {reason.rstrip('.')}.\n"
        f"To go back to step {step}, and on with a lower learning rate:\n"
        f"  areal-bus branch {quote(output)} {quote(branch)} --step {step}\n"
        f"  areal-bus train {quote(f'{branch}/config.yaml')} train.lr={lr / 3:.2g}"
    )

"""The areal-bus command."""

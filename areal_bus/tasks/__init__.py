"""Data sets, prompts and workflows."""

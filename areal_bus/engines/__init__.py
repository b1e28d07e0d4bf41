"""Interruptible generation: one protocol, with torch and vLLM behind it."""

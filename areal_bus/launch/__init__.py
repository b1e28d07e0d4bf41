"""Checking a run and starting its processes."""

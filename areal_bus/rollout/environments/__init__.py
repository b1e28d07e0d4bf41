"""Workflows that play the environments of other libraries. Those run in processes of their own."""

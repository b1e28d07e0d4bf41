"""Typed events over authenticated ZeroMQ sockets."""

"""The controller's decisions, as plain logic with no socket, file or clock of its own."""

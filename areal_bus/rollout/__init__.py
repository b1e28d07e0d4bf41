"""From a task to a group of graded answers."""

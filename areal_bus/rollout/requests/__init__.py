"""Reading and checking a call with a whole chat, whether it came over HTTP or from a workflow."""

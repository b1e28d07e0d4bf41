"""From a batch to the next weights."""

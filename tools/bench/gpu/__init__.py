"""`make gpu`: the checks and benchmarks that need a GPU, in pieces. See docs/gpu-check.md."""

"""A model of the trainer on an H100: the real learner on fake tensors, with a price on each kernel."""

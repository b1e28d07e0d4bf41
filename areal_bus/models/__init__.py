"""Finding, loading and running transformers models, for the torch engine and the trainer."""

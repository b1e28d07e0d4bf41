"""Publishing and verifying versions."""

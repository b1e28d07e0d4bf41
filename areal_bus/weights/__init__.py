"""Publishing, passing on and verifying versions."""

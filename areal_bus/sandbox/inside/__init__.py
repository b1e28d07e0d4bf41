"""What runs inside the sandbox. It imports only the standard library, and itself by relative names."""

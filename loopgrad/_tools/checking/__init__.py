"""`check_gradients`."""

"""`explain`, `profile`, `compare` and `check_gradients`."""

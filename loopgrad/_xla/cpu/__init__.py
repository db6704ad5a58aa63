"""The passes that make XLA's CPU code faster. They change results only by rounding."""

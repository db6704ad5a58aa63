"""`python -m loopgrad check`."""

"""`python -m loopgrad run`."""

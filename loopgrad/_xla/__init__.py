"""The passes that prepare a program for XLA. `passes.py` lists them."""

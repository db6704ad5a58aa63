"""Passes from program to program, which keep the meaning or run better. `passes.py` lists them."""

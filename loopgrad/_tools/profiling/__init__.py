"""Measure and explain the memory that a function uses."""

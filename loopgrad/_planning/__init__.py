"""Checkpoint schedules and budgets, in integers, and the target that they are made for."""

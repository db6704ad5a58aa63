"""Checkpoint schedules, as arithmetic on integers."""

"""Schedules for graphs with no loop: in which order the ops run, and which of them run again."""

"""Checkpoint schedules and memory budgets, as integer arithmetic. Nothing here knows of tensors."""

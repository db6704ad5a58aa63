"""Attention as a loop over blocks of its scores."""

"""Writes a program into a graph."""

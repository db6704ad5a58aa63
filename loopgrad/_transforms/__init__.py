"""Functions from a program to a program."""

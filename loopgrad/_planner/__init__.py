"""Recognises what a loop is, estimates its costs, and makes every choice of how it runs."""

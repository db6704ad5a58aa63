"""The public functions, with the checks of their arguments."""

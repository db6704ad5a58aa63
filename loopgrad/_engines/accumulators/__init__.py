"""The ways to gather an output over all the steps."""

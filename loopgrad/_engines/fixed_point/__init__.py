"""The engines for a fixed point: plain iteration for its value, and a linear solve for its derivatives."""

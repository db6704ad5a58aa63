"""Differentiable ops with gradients of their own."""

"""Errors, caches, tensor helpers, and the one door to TensorFlow's private names."""

"""Compiles and caches kernels, and binds a forward and a backward function into one op."""

"""Steps in while TensorFlow traces a function, to take over its loops and to split its huge tensors."""

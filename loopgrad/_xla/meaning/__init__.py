"""The passes that make XLA give the results of TensorFlow's own kernels."""

"""Steps in while TensorFlow traces its loops, and runs them as loopgrad's."""

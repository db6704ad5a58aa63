"""Differentiate TensorFlow loops in a small fraction of the memory."""

from loopgrad._errors import GradientCheckError, LoopgradError

__version__ = "0.1.0"

__all__ = ["GradientCheckError", "LoopgradError"]

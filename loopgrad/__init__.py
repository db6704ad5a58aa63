"""Differentiate TensorFlow loops in a small fraction of the memory."""

from loopgrad._errors import GradientCheckError, LoopgradError
from loopgrad._profiling.profile import profile

__version__ = "0.1.0"

__all__ = ["GradientCheckError", "LoopgradError", "profile"]

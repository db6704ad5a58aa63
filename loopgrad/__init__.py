"""Differentiate TensorFlow loops in a small fraction of the memory."""

from loopgrad import keras, losses
from loopgrad._checking.check import check_gradients
from loopgrad._errors import GradientCheckError, LoopgradError
from loopgrad._loops.dependent import scan, while_loop
from loopgrad._loops.independent import map_loop, reduce_loop
from loopgrad._ops.defun import defun
from loopgrad._ops.numpy_op import numpy_op
from loopgrad._ops.override import override_gradients
from loopgrad._ops.recompute import recompute
from loopgrad._profiling.compare import Comparison, compare
from loopgrad._profiling.explain import Explanation, explain
from loopgrad._profiling.profile import Profile, profile

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "Explanation",
    "GradientCheckError",
    "LoopgradError",
    "Profile",
    "check_gradients",
    "compare",
    "defun",
    "explain",
    "keras",
    "losses",
    "map_loop",
    "numpy_op",
    "override_gradients",
    "profile",
    "recompute",
    "reduce_loop",
    "scan",
    "while_loop",
]

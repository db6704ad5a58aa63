"""Differentiate TensorFlow loops in a small fraction of the memory."""

from loopgrad import keras, losses
from loopgrad._api.attention import attention
from loopgrad._api.convert import convert
from loopgrad._api.defun import defun
from loopgrad._api.fixed_point import fixed_point
from loopgrad._api.numpy_op import numpy_op
from loopgrad._api.override import override_gradients
from loopgrad._api.recompute import keep, recompute
from loopgrad._api.reduce import map_loop, reduce_loop
from loopgrad._api.scan import scan, while_loop
from loopgrad._base.errors import ConvergenceError, GradientCheckError, LoopgradError, LoopgradWarning
from loopgrad._tools.checking.check import check_gradients
from loopgrad._tools.explain import Explanation, explain
from loopgrad._tools.profiling.compare import Comparison, compare
from loopgrad._tools.profiling.profile import Profile, profile

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "ConvergenceError",
    "Explanation",
    "GradientCheckError",
    "LoopgradError",
    "LoopgradWarning",
    "Profile",
    "attention",
    "check_gradients",
    "compare",
    "convert",
    "defun",
    "explain",
    "fixed_point",
    "keep",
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

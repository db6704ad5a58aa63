"""The errors that loopgrad raises. Each is also the built-in that a caller would catch."""

import re
import warnings


class LoopgradError(Exception):
    """Base class of every error that loopgrad raises."""

    # AutoGraph rebuilds an exception with its own type only if it has this very constructor.
    __init__ = Exception.__init__


class LoopgradValueError(LoopgradError, ValueError):
    """An argument or a result has the right type and an unusable value or shape."""


class LimitError(LoopgradValueError):
    """`memory_limit` cannot be met."""

    @property
    def needed(self) -> int:
        """The least limit that would do. It is read from the message, since AutoGraph keeps only that."""
        return int(re.findall(r"would do is (\d+)", str(self))[-1])


class LoopgradTypeError(LoopgradError, TypeError):
    """An argument or a result has the wrong type, dtype or structure."""


class UnsupportedError(LoopgradError, NotImplementedError):
    """loopgrad cannot do this exactly, so it does not do it at all."""


class GradientCheckError(LoopgradError, AssertionError):
    """A gradient disagrees with finite differences."""


class ConvergenceError(LoopgradError, ArithmeticError):
    """`fixed_point` has found no solution, or none for its gradient."""


class LoopgradWarning(UserWarning):
    """The result is right, but costs more than was asked for."""


def warn(message: str) -> None:
    warnings.warn(message, LoopgradWarning, stacklevel=1)

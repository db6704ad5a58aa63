"""Imports TensorFlow's private modules, and checks that they still have the names which loopgrad uses."""

import importlib
import inspect
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import UnsupportedError

TESTED_VERSIONS = "2.18 to 2.22"
# The names that have been checked, by the paths of their modules.
declared: dict[str, set[str]] = {}


def private(path: str, names: str) -> Any:
    """Import a module of `tensorflow.python`. A moved name fails now, and not halfway through a gradient.

    `Owner.name` stands for an attribute of a class or of its instances, or for a function's parameter.
    """
    try:
        module = importlib.import_module("tensorflow.python." * (not path.startswith("tensorflow.")) + path)
    except ImportError as error:
        raise _moved(path) from error
    for name in names.split():
        owner, _, attribute = name.partition(".")
        if not hasattr(module, owner) or (attribute and not _has(getattr(module, owner), attribute)):
            raise _moved(f"{path}.{name}")
    declared.setdefault(path, set()).update(names.split())
    return module


def _has(owner: Any, name: str) -> bool:
    """Tell whether a class has an attribute, or else whether the code of its methods names one."""
    classes = getattr(owner, "__mro__", ())
    members = [owner, *(getattr(each, "fget", each) for base in classes for each in vars(base).values())]
    codes = (inspect.unwrap(member).__code__ for member in members if inspect.isfunction(member))
    return hasattr(owner, name) or any(name in c.co_names + c.co_consts + c.co_varnames for c in codes)


def _moved(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"loopgrad relies on a private name that TensorFlow {tf.__version__} has moved ({name}). "
        f"It is tested with TensorFlow {TESTED_VERSIONS}: install one of those, or a newer loopgrad."
    )

"""Finds the line of the user's code that made an op."""

import contextlib
import functools
import inspect
import os
import pathlib
import traceback
from typing import Any

import tensorflow as tf

from loopgrad._base.notes import Note
from loopgrad._base.tf_private import tf_graphs

# The folders whose code is not the user's. A package that builds on another library adds that one's.
library_folders = ["tensorflow"]
# The op that the user's code made, on loopgrad's copy of it.
COPY_OF = Note[tf.Operation]()
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY, _INSTALLED = os.path.dirname(os.__file__) + os.sep, {"site-packages", "dist-packages"}
_GENERATED = "__autograph_generated_file"


def may_be_users(filename: str) -> bool:
    """Tell whether a file is not loopgrad's, TensorFlow's or Keras's."""
    inside = filename.startswith((_PACKAGE, "<frozen"))
    inside |= any(f"{os.sep}{folder}{os.sep}" in filename for folder in library_folders)
    return not (inside or os.path.basename(filename) in ("contextlib.py", "functools.py"))


def is_user_file(filename: str) -> bool:
    """Tell whether it is not written by AutoGraph either."""
    return may_be_users(filename) and not os.path.basename(filename).startswith(_GENERATED)


def is_installed(filename: str) -> bool:
    return filename.startswith(_STANDARD_LIBRARY) or bool(_INSTALLED.intersection(filename.split(os.sep)))


def line_of(op: tf.Operation) -> str:
    """Give the line of the user's code that made `op`. It is a library's only if the user has none."""
    op = COPY_OF.of(op) or op
    frames = [frame for frame in op.traceback or () if is_user_file(frame.filename)]
    # Generated op wrappers have no file, but then neither has a program given on the command line.
    frames = [frame for frame in frames if frame.filename != "<string>"] or frames
    frames = [frame for frame in frames if not is_installed(frame.filename)] or frames
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else f"'{op.name}'"


def short_tracebacks() -> contextlib.AbstractContextManager[Any]:
    """Keep all but the user's own lines out of the errors that the ops made in this block may raise."""
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())}
    others = (name for name in files if is_installed(name) or name.startswith("<frozen"))
    return tf_graphs.hiding_files(_own_files().union(others))


@functools.cache
def _own_files() -> frozenset[str]:
    return frozenset([contextlib.__file__, *map(str, pathlib.Path(_PACKAGE).rglob("*.py"))])

"""Finds the line of the user's code that made an op."""

import os

import tensorflow as tf

from loopgrad._base.notes import Note

# The folders whose code is not the user's. A package that builds on another library adds that one's.
library_folders = ["tensorflow"]
# The op that the user's code made, on loopgrad's copy of it.
COPY_OF = Note[tf.Operation]()
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_user_file(filename: str) -> bool:
    inside = filename.startswith((_PACKAGE, "<frozen"))
    inside |= any(f"{os.sep}{name}{os.sep}" in filename for name in library_folders)
    return not inside and os.path.basename(filename) not in ("contextlib.py", "functools.py")


def line_of(op: tf.Operation) -> str:
    """The line of the user's code that made `op`."""
    op = COPY_OF.of(op) or op
    frames = [frame for frame in op.traceback or () if is_user_file(frame.filename)]
    # Generated op wrappers have no file, but then neither has a program given on the command line.
    frames = [frame for frame in frames if frame.filename != "<string>"] or frames
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else f"'{op.name}'"

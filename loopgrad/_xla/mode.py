"""How a program will run, which decides the passes that it goes through."""

import enum


class Mode(enum.Flag):
    # On TensorFlow's own kernels.
    GRAPH = 0
    # XLA runs it. By itself, this means on account of a function of the user's, where nothing can raise.
    XLA = enum.auto()
    # loopgrad answers for the meaning of TensorFlow's kernels: their draws and their NaNs.
    FAITHFUL = enum.auto()
    COMPILED = XLA | FAITHFUL
    # And for their errors, which are raised after the compiled function.
    CHECKED = enum.auto()
    # It runs as a graph, but repeats what a compiled one computed, so its ops are compiled in pieces.
    IN_PIECES = enum.auto()
    # Only the shapes of the results matter, and the loop may have no steps.
    TRIAL = enum.auto()

"""Runs a script or a module as Python would, and converts its functions once it has imported TensorFlow.

This file runs in a new interpreter, outside the package. So the script can still set the environment
variables that TensorFlow and Keras read when they are imported.
"""

import builtins
import importlib
import os
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def main(limit: str, *command: str) -> None:
    def start() -> None:
        sys.path.append(os.path.dirname(_PACKAGE))
        importlib.import_module("loopgrad._tools.running.summary").start(int(limit) or None)
        sys.path.pop()
        eager_fits = importlib.import_module("loopgrad.keras._convert").convert_eager_fits
        after_import("keras", lambda: eager_fits(int(limit) or None))

    after_import = runpy.run_path(os.path.join(_PACKAGE, "_base", "imports.py"))["after_import"]
    after_import("tensorflow", start, within=("keras", "loopgrad", "tf_keras"))
    # It outlasts the script, since threads and exit handlers may still pickle its classes.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # noqa: SLF001
    try:
        if command[0] == "-m":
            sys.argv, sys.path[0] = ["-m", *command[2:]], os.getcwd()
            run_module(command[1])
        elif os.path.isdir(path := os.path.abspath(command[0])):
            sys.argv, sys.path[0] = list(command), path
            run_module("__main__", alter_argv=False)
        else:
            sys.argv, sys.path[0] = list(command), os.path.dirname(os.path.realpath(path))
            module.__file__, module.__loader__ = path, (loader := SourceFileLoader("__main__", path))
            exec(loader.source_to_code(loader.get_data(path), path), vars(module))
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])

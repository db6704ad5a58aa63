"""Runs a function in a process of its own, so that no measurement sees what another has left behind."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_fresh_process(function: Callable[..., Result], *args: Any) -> Result:
    """The process is forked from one that has imported TensorFlow, but has not started its runtime."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "keras"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()

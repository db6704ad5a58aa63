"""Sends tensors of a few entries, and loops of a few steps, down the paths that large ones take.

Each threshold is a constant beside the code that reads it. Here it goes by its name in lower case.
"""

import contextlib
import dataclasses
import functools
import math
import sys
from unittest import mock

from loopgrad._base.target import Target
from loopgrad._base.tf_private import tf_settings

PATHS = {
    "compiling": {"seconds_worth_compiling": 0, "most_compiled_shapes": 10**6},
    "converting": {"converted_bytes": 0},
    "patches": {"least_patched": 0},
    "tiles": {"cached_bytes": 16},
    "large draws": {"large_draw": 1},
    "batches": {"fewest_batched": 2},
    "lanes": {"lane_entries": 0},
    "panels": {"cached_bytes": 16, "paneled_caches": 2, "narrowest_panel": 1},
    "parts": {"cached_bytes": 16, "parted_caches": 1, "fewest_product_rows": 1},
    "library products": {"small_product": 0, "transposed_side": 3, "matrix_flops": 0},
    "short sums": {"library_reduction": 0},
    "chains": {"repeated_ops": 0, "longest_chain": 6},
    "long sums": {"sum_run": 2, "large_sum_run": 2},
    "pairs": {"paired_steps": 0, "paired_ops": 24, "paired_carry_bytes": 0},
    "running ahead": {"cores": 2, "ahead_seconds": 0, "grouped_steps": 2},
    "tapering": {"tapered_bytes": 0, "tapered_share": 100},
    "overwriting": {"in_place_bytes": 0},
    "growing lists": {"longest_reserved_list": 0},
    "saved values": {"saved_share": 0, "saved_ratio": 0},
    "blocks": {"block_steps": 2, "block_bytes": 0, "blocked_eager_steps": 0, "retaining_seconds": 0},
    "side by side": {"cores": 2, "side_by_side_seconds": 0},
    "small bases": {"smallest_basis": 2, "basis_bytes": 0},
    "splitting": {
        **{"split_bytes": 0, "sliced_bytes": 32, "split_gain": 0, "slice_bytes": 256},
        **{"work": 100, "work_for_much": 100, "much": 0, "summed_slices": 3, "large_total_bytes": 0},
    },
    "recomputing": {"recomputed_bytes": 0, "least_saving": -10, "summed_bytes": 0},
    "attention": {"cpu_side": 3},
}
AS_IF_LARGE = {name: value for constants in PATHS.values() for name, value in constants.items()}
# Each piece takes a while to compile, so this path is not among the others.
IN_PIECES = {"seconds_worth_compiling": -math.inf, "gain_of_pieces": -math.inf, "most_guarded": 0}
# Plans for a GPU, which run on the CPU all the same.
AS_IF_GPU = {"device": "GPU", "rounds_products": True, "counted_run": 2}
_FACTS = {field.name for field in dataclasses.fields(Target)}
_current, _switches = Target.current, tf_settings.switches
# What is forced now.
settings = {}


@functools.cache
def _places(name):
    """List the modules that have a constant, each with the constant's name and default there."""
    modules = [module for path, module in list(sys.modules.items()) if path.startswith("loopgrad.")]
    spellings = name.upper(), f"_{name.upper()}"
    found = [
        (module, each, vars(module)[each]) for module in modules for each in spellings if each in vars(module)
    ]
    assert found, f"loopgrad has no constant {name.upper()}."
    return found


@contextlib.contextmanager
def forced(*paths, **constants):
    """Force these paths, by their names or as dicts of constants, and no others. It holds in all threads."""
    for path in reversed(paths):
        constants = (PATHS[path] if isinstance(path, str) else path) | constants
    facts = {name: value for name, value in constants.items() if name in _FACTS}
    key = frozenset(constants.items())
    with contextlib.ExitStack() as stack:
        for name in (settings.keys() | constants.keys()) - _FACTS:
            for module, spelling, default in _places(name):
                stack.enter_context(mock.patch.object(module, spelling, constants.get(name, default)))
        stack.enter_context(
            mock.patch.object(Target, "current", lambda: dataclasses.replace(_current(), **facts))
        )
        # That is part of every cache key.
        stack.enter_context(
            mock.patch.object(tf_settings, "switches", lambda: _switches() + (key,) * bool(key))
        )
        stack.enter_context(mock.patch.dict(settings, constants, clear=True))
        yield

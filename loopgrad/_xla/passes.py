"""The passes, in order. Derivatives have been taken by now, so a pass needs none, and serves every order."""

import enum
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from loopgrad._base.target import Target
from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._transforms import inlining, precise_products, trial, views
from loopgrad._xla import gpu, simplifications
from loopgrad._xla.cpu import chains, convolutions, products, splitting, stencils
from loopgrad._xla.meaning import (
    assertions,
    checks,
    draws,
    extremes,
    fences,
    forms,
    guards,
    moving_slices,
    pieces,
    repairs,
)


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
    # If a check fails, the work is repeated in pieces. So some ops need to be right only for ordinary inputs.
    GUARDED = enum.auto()
    # Products keep the digits of float32, although the device rounds their operands to TensorFloat-32.
    PRECISE = enum.auto()
    # It runs as a graph, but repeats what a compiled one computed, so its ops are compiled in pieces.
    IN_PIECES = enum.auto()
    # Only the shapes of the results matter, and the loop may have no steps.
    TRIAL = enum.auto()


class Pass(NamedTuple):
    # It rewrites the program's own nodes. Unless it `is_deep`, `lowered` takes it to the nested programs.
    run: Callable[..., Program]
    # It runs in the modes that include the first, and have nothing of the second.
    mode: Mode
    unless: Mode = Mode.GRAPH
    is_deep: bool = False


PASSES = (
    Pass(assertions.deferred, Mode.CHECKED, is_deep=True),
    Pass(precise_products.in_three_parts, Mode.PRECISE),
    Pass(guards.beside_kernels, Mode.IN_PIECES | Mode.GUARDED),
    Pass(pieces.grouped, Mode.IN_PIECES),
    Pass(views.copied, Mode.GRAPH, unless=Mode.XLA),
    Pass(extremes.behind_barriers, Mode.XLA),
    Pass(inlining.with_kernel_calls, Mode.XLA, unless=Mode.TRIAL | Mode.PRECISE),
    Pass(inlining.flattened, Mode.XLA),
    Pass(checks.added, Mode.CHECKED),
    Pass(guards.added, Mode.CHECKED | Mode.GUARDED),
    Pass(guards.for_ordinary_inputs, Mode.XLA | Mode.GUARDED),
    Pass(trial.padded, Mode.TRIAL),
    Pass(forms.written_out, Mode.COMPILED),
    Pass(repairs.repaired, Mode.COMPILED),
    Pass(fences.fenced, Mode.COMPILED, is_deep=True),
    Pass(draws.portable, Mode.COMPILED),
    Pass(moving_slices.in_two_steps, Mode.XLA),
    Pass(simplifications.simplified, Mode.XLA),
    Pass(draws.isolated, Mode.XLA),
)
CPU_PASSES = (
    products.as_matrices,
    products.transposed,
    stencils.unrolled,
    convolutions.as_convolutions,
    splitting.in_lanes,
    splitting.in_panels,
    splitting.in_tiles,
    products.short_sums,
    chains.cut,
)
GPU_PASSES = (gpu.with_native_barriers,)

_FOR_A_TARGET = repairs.repaired, draws.portable, splitting.in_panels, splitting.in_tiles


def lowered(program: Program, mode: Mode, target: Target) -> Program:
    """Apply each pass to the whole program in turn. Each sees the ops that the earlier ones have written."""
    for each in PASSES + tuple(Pass(run, Mode.XLA) for run in (GPU_PASSES if target.on_gpu else CPU_PASSES)):
        program = _applied(each, program, mode, target)
    return program


def _applied(each: Pass, program: Program, mode: Mode, target: Target) -> Program:
    def with_bodies(node: Node) -> list[Node]:
        if not node.bodies:
            return [node]
        own = Mode.COMPILED | mode & Mode.GUARDED if node.type == ops.PIECE else Mode.XLA
        inner = own | mode & (Mode.TRIAL | Mode.PRECISE) if node.is_compiled_call else mode
        return [replace(node, bodies=tuple(_applied(each, body, inner, target) for body in node.bodies))]

    applies = each.mode in mode and not each.unless & mode
    if any(node.bodies for node in program.nodes) and not (applies and each.is_deep):
        program = program.rewritten(with_bodies)
    given = (program, target) if each.run in _FOR_A_TARGET else (program,)
    return each.run(*given) if applies else program

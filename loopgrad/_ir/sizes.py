"""The memory, the arithmetic and the steps that a program takes, from its ops and shapes."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.tensors import are_known
from loopgrad._base.units import format_bytes
from loopgrad._ir import ops
from loopgrad._ir.axes import axes_of
from loopgrad._ir.program import Node, Program


def entries(spec: tf.TensorSpec | tf.Tensor, unknown_length: int = 1) -> int:
    return math.prod(unknown_length if n is None else n for n in spec.shape) if spec.shape.rank else 1


def size(spec: tf.TensorSpec) -> int:
    """Count the bytes of a tensor, with 1 for each unknown length."""
    return entries(spec) * (8 if spec.dtype in (tf.variant, tf.string, tf.resource) else spec.dtype.size)


def is_countable(specs: Iterable[tf.TensorSpec]) -> bool:
    """Tell whether they are all numbers or truth values, of known shapes that are not empty."""
    is_number = (bool(s.shape.num_elements()) and (s.dtype in ops.PLAIN or s.dtype.is_integer) for s in specs)
    return all(is_number)


def total(specs: Iterable[tf.TensorSpec]) -> int:
    return sum(map(size, specs))


# An unknown length goes by a name. Lengths that are proved equal have the same one.
Lengths = tuple[int | str, ...]
# What an unknown length, and the number of steps of a nested loop that has no bound, are taken to be.
ASSUMED_LENGTH, ASSUMED_STEPS = 128, 100


class Size(collections.Counter[tuple[str, ...]]):
    """A number of bytes as a polynomial: each product of unknown lengths has its coefficient."""

    def at(self, length: int = ASSUMED_LENGTH) -> int:
        return sum(count * length ** len(names) for names, count in self.items())

    def times(self, factor: int) -> "Size":
        return Size({names: count * factor for names, count in self.items()})

    def plus(self, other: "Size", sign: int = 1) -> "Size":
        counts = {names: self[names] + sign * other[names] for names in self.keys() | other.keys()}
        return Size({names: count for names, count in counts.items() if count})

    def __str__(self) -> str:
        short = {name: f"n{i}" for i, name in enumerate(sorted(set(itertools.chain(*self))), 1)}
        order = sorted(self, key=len, reverse=True)
        terms = ([format_bytes(self[names]), *map(short.__getitem__, names)] for names in order)
        return " + ".join(map(" x ".join, terms))


def lengths(program: Program, given: Sequence[Lengths | None] = ()) -> dict[str, Lengths]:
    """Give each value's lengths. `given` has those of the inputs, for the body of another op."""

    def own(name: str, known: Mapping[int, int | str]) -> Lengths:
        shape = program.value_specs[name].shape
        axes = enumerate(shape if shape.rank else ())
        return tuple(known.get(i, f"{name}[{i}]") if n is None else n for i, n in axes)

    found = {n: own(n, dict(enumerate(x or ()))) for n, x in itertools.zip_longest(program.inputs, given)}
    for node in program.nodes:
        axes = None if are_known(node.specs) else axes_of(node, program)
        position = axes.shape if axes and node.type != "Tile" else None
        measured = None if position is None else program.maker(node.inputs[position])
        by_label = collections.defaultdict(set)
        for name, labels in zip(node.inputs, axes.inputs if axes else ()):
            for label, length in zip(labels, found[name]):
                by_label[label].add(length)
        for position, name in enumerate(node.outputs):
            places = enumerate(axes.outputs[position] if axes else ())
            known = {i: min(by_label[x]) for i, x in places if x is not None and len(by_label[x]) == 1}
            if measured and measured.type == "Shape":
                known = dict(enumerate(found[measured.inputs[0]]))
            found[name] = own(name, known) if name else ()
    return found


def peak(program: Program, given: Sequence[Lengths | None] = ()) -> Size:
    """Estimate the most that one run holds at a time, op by op, besides its inputs."""
    return _memory(program, given)[0]


def peak_bytes(program: Program) -> int:
    """Give the `peak`, with 1 for each unknown length."""
    return peak(program).at(1)


def _memory(program: Program, given: Sequence[Lengths | None]) -> tuple[Size, list[Size]]:
    """Give the peak, and what each output holds that the inputs did not. A list holds its elements."""
    shapes, empty, last = lengths(program, given), Size(), len(program.nodes)
    owners = {name: program.source(name, ops.VIEWS) for name in program.value_specs}
    uses = ((name, i) for i, node in enumerate(program.nodes) for name in (*node.outputs, *node.inputs))
    last_use = {owners[name]: i for name, i in uses if name}
    last_use |= {owners[name]: last for name in program.outputs if name}

    def dense(name: str) -> Size:
        known = [length for length in shapes[name] if isinstance(length, int)]
        names = sorted(length for length in shapes[name] if isinstance(length, str))
        return Size({tuple(names): size(tf.TensorSpec(known, program.value_specs[name].dtype))})

    def content(name: str) -> Size:
        return held.get(owners[name], empty) if program.value_specs[name].dtype == tf.variant else dense(name)

    held: dict[str, Size] = {}
    live = most = empty
    for i, node in enumerate(program.nodes):
        arguments = [] if node.split else [shapes.get(name) for name in node.arguments]
        inner = [_memory(body, arguments) for body in node.bodies]
        steps = (most_steps_of(node, program) or ASSUMED_STEPS) if ops.has(node, ops.LOOP) else 1
        made = {}
        for position, name in enumerate(node.outputs):
            if not name or owners[name] != name or node.type in ("Const", "ReadVariableOp"):
                continue
            if node.specs[position].dtype != tf.variant:
                made[name] = dense(name)
            elif inner:
                added = max((each[position] for _, each in inner[ops.has(node, ops.LOOP) :]), key=Size.at)
                before = content(node.inputs[position]) if ops.has(node, ops.LOOP) else empty
                made[name] = added.times(steps).plus(before)
            else:
                made[name] = functools.reduce(Size.plus, map(content, node.inputs), empty)
        dying = [n for n in {owners[name] for name in node.inputs if name} if last_use[n] == i and n in held]
        # Most elementwise kernels, and all the ops on lists, write over an input that nothing else needs.
        is_in_place = ops.has(node, ops.WRITES_LIST) or not (ops.has(node, ops.PRODUCT) or node.bodies)
        fitting = (held[n] for n in dying if held[n] in made.values() or ops.has(node, ops.WRITES_LIST))
        reused = fitting if is_in_place else ()
        held |= made
        live = functools.reduce(Size.plus, made.values(), live)
        during = live.plus(max((each for each, _ in inner), key=Size.at, default=empty))
        most = max(most, during.plus(max(reused, key=Size.at, default=empty), -1), key=Size.at)
        for name in (*dying, *(name for name in made if last_use[name] == i)):
            live = live.plus(held.pop(name), -1)
    return most, [held.get(owners[name], empty) if name else empty for name in program.outputs]


def flops(node: Node, program: Program) -> float:
    """Count the arithmetic in a matrix product, a convolution or a gradient of one."""
    if node.type.startswith(ops.CONVOLUTIONS):
        _, kernel, result = convolved(node, program)
        axis = -1 if node.attrs["data_format"].s.endswith(b"C") else 1
        channels = result.shape[axis] if result.shape.rank else 1
        return 2 * entries(result) * entries(kernel) / (channels or 1)
    if not ops.has(node, ops.PRODUCT) or (axes := axes_of(node, program)) is None:
        return 0
    pairs = zip(itertools.chain(*axes.inputs), itertools.chain(*program.shapes(node.inputs)))
    return 2 * math.prod({label: length or 1 for label, length in pairs if label is not None}.values())


def convolved(node: Node, program: Program) -> tuple[tf.TensorSpec, tf.TensorSpec, tf.TensorSpec]:
    """Give the image, the kernel and the result of a convolution, or of the one whose gradient `node` is."""
    given = [program.value_specs[name] for name in node.inputs]
    image = node.specs[0] if "Input" in node.type else given[0]
    kernel = node.specs[0] if "Filter" in node.type else given[1]
    return image, kernel, given[2] if "Backprop" in node.type else node.specs[0]


def dividing(length: int, most: int) -> int | None:
    """Find the largest divisor of `length` that is at most `most`, and more than half of it."""
    return next((near for near in range(most, most // 2, -1) if length % near == 0), None)


def most_steps(cond: Program, body: Program, initial: Callable[[int], Any]) -> int | None:
    """Find the least bound on a counter. `initial` gives a loop variable's first value, if that is known."""

    def number(value: Any) -> int | None:
        return int(value) if np.ndim(value) == 0 and np.asarray(value).dtype.kind == "i" else None

    def constant(name: str, program: Program) -> int | None:
        if (i := program.origins.get(name)) is None:
            return number(program.constant(name))
        return number(initial(i)) if body.origins.get(body.outputs[i]) == i else None

    bounds, tests = [], [cond.maker(cond.outputs[0], ops.VIEWS)]
    for test in filter(None, tests):
        if test.type == "LogicalAnd":
            tests += [cond.maker(name, ops.VIEWS) for name in test.inputs]
        elif test.type in ("Less", "LessEqual") and (i := cond.origins.get(test.inputs[0])) is not None:
            update = body.maker(body.outputs[i], ops.VIEWS)
            if update and update.type == "AddV2" and body.origins.get(update.inputs[0]) == i:
                start, stop = number(initial(i)), constant(test.inputs[1], cond)
                stride = constant(update.inputs[1], body)
                if start is not None and stop is not None and stride and stride > 0:
                    bounds.append(len(range(start, stop + (test.type == "LessEqual"), stride)))
    return min(bounds, default=None)


def most_steps_of(loop: Node, program: Program) -> int | None:
    return most_steps(loop.bodies[0], loop.bodies[1], lambda i: program.constant(loop.inputs[i]))

"""Calls a loop over slices. Where lengths are unknown, a run first checks the plan's guesses."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base.notes import Mark
from loopgrad._base.tensors import Values, are_known, spec_of
from loopgrad._base.tf_private import tf_functions, tf_graphs
from loopgrad._convert.copying import Definition
from loopgrad._convert.recomputing.nested_bytes import HELD, LIKELY_SHAPES
from loopgrad._engines.loop import Options
from loopgrad._engines.slices import Slices
from loopgrad._ir import sizes
from loopgrad._ir.program import Node, Program
from loopgrad._ir.step import USE_XLA, Step
from loopgrad._planner import calling, choosing, slices
from loopgrad._planner.splits import Loop
from loopgrad._runtime.compiling import Request
from loopgrad._runtime.kernel import Kernel, kernel_for
from loopgrad._runtime.plan import Operands, Plan
from loopgrad._transforms import unknown_lengths, windows
from loopgrad._transforms.sampling import Sample
from loopgrad._xla.passes import Mode

# If a tensor that is worth slicing has only so many units, each of them fills a slice.
_FEW_UNITS = 16
# A sum over slices has a slice's addend beside it, and what the products pack of the operands of that size.
_COPIES_OF_SUMS = 3


class Worth(NamedTuple):
    """From which size on a loop is worth running."""

    # The bytes of its largest tensor, in terms of symbols, and the least that they have to be.
    largest_bytes: int
    least_bytes: int


class SliceCall:
    def __init__(self, loop: Loop, program: Program, sample: Sample, options: Options) -> None:
        # `program` has the constants that the loop takes.
        self.loop, self.program, self.sample, self.options = loop, program, sample, options
        self.symbols, self.kernels = sample.symbols, list[Kernel]()
        made = {name for node in loop.nodes for name in node.outputs}
        taken = dict.fromkeys(name for node in loop.nodes for name in node.inputs if name not in made)
        makers = (program.producers.get(name) for name in taken)
        self._constants = {node.outputs[0]: node for node in makers if node and node.type == "Const"}
        self.arguments = [name for name in taken if name not in self._constants]

    def __call__(self, definition: Definition, inputs: Values, worth: Worth) -> list[tf.Tensor]:
        """Give the loop's results. The `inputs` are its arguments, and those of its `definition`."""

        def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
            values = dict(zip(inputs, tensors))
            if not self.symbols.primes or (
                are_known(tensors) and self.sample.scalars.keys().isdisjoint(values)
            ):
                return self._sliced(self.loop.nodes, values, {})
            lengths, holds = self._lengths(values)
            holds &= self.symbols.value(worth.largest_bytes, lengths) >= worth.least_bytes
            # An index into a tensor of more entries would have overflowed.
            made = [tensor.name for op, _ in definition.operations for tensor in op.outputs]
            for number in sorted(self.sample.narrow_numbers(made)):
                holds &= self.symbols.value(number, lengths) <= tf.int32.max
            for number in sorted(self.sample.above_one(made)):
                holds &= self.symbols.value(number, lengths) > 1

            def whole() -> list[tf.Tensor]:
                found = definition.copied({name: values[name] for name in definition.inputs})
                return [found[name] for name in self.loop.results]

            return tf.cond(holds, lambda: self._fitting(values, lengths), whole)

        # TensorFlow would put an op with effects behind all the earlier ones, which may need its results.
        run.__name__ = f"{Mark.KERNEL.value}slices"
        # With both branches of each call inlined, the graph optimizer would take half as long again.
        function = tf_functions.traced(run, *map(spec_of, inputs.values()), opaque=bool(self.symbols.primes))
        with tf_graphs.unfolded():
            results = tf_graphs.call_without_effects(function, list(inputs.values()))
        if self.symbols.primes:
            tf_graphs.vectorize_by_loop(results[0].op, "it takes slices of unknown lengths")
        joins = (pair for node in self.loop.nodes if node.split for pair in zip(node.split.joins, node.specs))
        sums = sizes.total(spec for how, spec in joins if isinstance(how, str))
        in_flight = max(node.split.in_flight for node in self.loop.nodes if node.split)
        HELD.put(results[0].op, in_flight * self.loop.slice_bytes + _COPIES_OF_SUMS * sums)
        shapes = self.program.shapes(self.loop.results)
        LIKELY_SHAPES.put(results[0].op, [[None if self.symbols.within(n) else n for n in x] for x in shapes])
        return results

    def _lengths(self, values: Values) -> tuple[dict[int, Any], tf.Tensor]:
        """Find what each symbol stands for, and whether the inputs then have the planned shapes."""
        numbers, actual, holds = list[int](), [], []
        for name, tensor in values.items():
            shape = self.program.value_specs[name].shape
            if name in self.sample.scalars:
                numbers.append(self.sample.scalars[name])
                actual.append(tf.cast(tensor, tf.int64))
            if shape.rank is not None and not tensor.shape.is_fully_defined():
                holds.append(tf.equal(tf.rank(tensor), shape.rank))
                numbers += list(shape)
                actual += tf.unstack(
                    tf.pad(tf.shape(tensor, tf.int64), [[0, shape.rank]])[: shape.rank], shape.rank
                )
        lengths: dict[int, Any] = {}
        for number, length in sorted(
            zip(numbers, actual), key=lambda pair: len(self.symbols.factors(pair[0])[1])
        ):
            if new := sorted(self.symbols.within(number) - lengths.keys()):
                # If only a product of lengths is given, any factors of it will do.
                lengths |= dict.fromkeys(new, tf.constant(1, tf.int64))
                lengths[new[0]] = length // tf.maximum(
                    tf.cast(self.symbols.value(number, lengths), tf.int64), 1
                )
        holds += [length > 0 for length in lengths.values()]
        holds += [
            tf.equal(length, self.symbols.value(number, lengths)) for number, length in zip(numbers, actual)
        ]
        unbound = {prime: tf.constant(1, tf.int64) for prime in self.symbols.primes}
        return unbound | lengths, functools.reduce(tf.logical_and, holds, tf.constant(True))

    def _fitting(self, values: Values, lengths: dict[int, Any]) -> list[tf.Tensor]:
        """Run the loop, or the one that splits its slices in turn if a single unit is too large."""
        split = self.loop.nodes[0].split
        if self.loop.nested is None or split is None:
            return self._sliced(self.loop.nodes, values, lengths)
        if split.units <= _FEW_UNITS:
            return self._sliced(self.loop.nested, values, lengths)
        unit_bytes, room, _ = self.symbols.slices[split.size]
        branches = (
            functools.partial(self._sliced, x, values, lengths) for x in (self.loop.nested, self.loop.nodes)
        )
        return tf.cond(tf.convert_to_tensor(self.symbols.value(unit_bytes, lengths) > 2 * room), *branches)

    def _sliced(self, nodes: Sequence[Node], values: Values, lengths: dict[int, Any]) -> list[tf.Tensor]:
        loop, options = self.loop, self.options
        specs = self.program.specs_of(self.arguments)
        program = Program.of([*self._constants.values(), *nodes], self.arguments, specs, loop.results)
        program, given = unknown_lengths.with_single_lengths(program, self.symbols), []
        for name, old, new in zip(self.arguments, specs, program.specs):
            shape = [tf.cast(self.symbols.value(length, lengths), tf.int64) for length in new.shape]
            given.append(tf.identity(values[name]) if old == new else tf.reshape(values[name], shape))
        unknown = [
            tf.cast(lengths[prime], tf.int32) for prime in unknown_lengths.primes_of(program, self.symbols)
        ]
        if nodes[0].split and (nodes[0].split.size in self.symbols.slices or unknown):
            program = unknown_lengths.general(program, self.symbols)
            given += [tf.zeros([length, 0]) for length in unknown]
        for tensor, spec in zip(given, program.specs):
            tensor.set_shape(spec.shape)
        labels, slots = (
            tuple(f"{x}{i}" for i in range(n)) for x, n in (("x", len(given)), ("y", len(loop.results)))
        )
        step = Step(replace(windows.written_out(program), labels=labels), slots, frozenset(), 0, False)
        operands = Operands(dict(zip(labels, given)))
        if loop.selections:  # Only the pieces that are compiled by themselves round alike in all the loops.
            leader = Mode.COMPILED if options.jit_compile and not unknown else None
            request = Request("auto", obstacle="it has to round as another loop does", leader=leader)
        elif any(map(windows.is_draw, program.walk())):
            request = Request("auto", obstacle="XLA would draw other numbers")
        else:
            objection = slices.objection(loop.nodes[0].bodies[0], loop.slices is None, options.target)
            request = Request(options.jit_compile, objection=objection)
            if unknown and not objection and choosing.may_choose_at_run_time(options):
                operands.values[USE_XLA] = calling.is_compiled_for(step, unknown)
        self.kernels.append(
            kernel_for(Plan.of(Slices(step), operands, options.target, request, options.name))
        )
        outputs = self.kernels[-1](operands).outputs
        # No table knows this identity, so an enclosing loop does not compile all the pieces together.
        guard = tf.raw_ops.DebugGradientIdentity if loop.selections else tf.raw_ops.Identity
        return [guard(input=outputs[slot]) for slot in slots]

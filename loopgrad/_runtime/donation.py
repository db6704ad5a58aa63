"""Calls a function so that the checkpoints which it overwrites take no second copy.

XLA reuses an argument only if that is a variable, and a graph only if nothing else holds it. Where
something does, both work in a copy, so the results never depend on it.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._base.notes import Mark
from loopgrad._base.tensors import Values, after, without
from loopgrad._base.tf_private import tf_functions, tf_graphs, tf_values
from loopgrad._runtime.plan import Operands, Results


class Donation:
    """`call` takes operands of this signature. If it is `compiled`, it returns their checkpoints too."""

    def __init__(self, call: Callable[[Operands], Results], signature: Operands, compiled: bool) -> None:
        self._call, self._compiled = call, compiled
        self._signature = Operands._make(map(dict, signature))
        # A GPU has no int32 variables, and those checkpoints are only counters.
        self._specs = {slot: spec for slot, spec in signature.checkpoints.items() if spec.dtype != tf.int32}

    def eagerly(self, operands: Operands, owner: Values) -> tuple[Any, list[tf.Tensor]]:
        """A function and its arguments. The checkpoints are taken out of `operands` and their `owner`."""
        owner.clear()
        handles = {s: tf_values.anonymous_variable(operands.checkpoints.pop(s)) for s in self._specs}
        return self._from_variables, tf.nest.flatten((handles, operands))

    def in_graph(self, operands: Operands) -> Results:
        """For a compiled function. To all that reads the graph again, this is a plain call of it."""
        function, plain = self._functions
        results = tf_graphs.call_without_effects(function, tf.nest.flatten(operands))
        tf_graphs.stand_in(results[0].op, plain)
        return tf.nest.pack_sequence_as(function.structured_outputs, results)

    def _read(self, handles: Values) -> Values:
        dtypes = {slot: spec.dtype for slot, spec in self._specs.items()}
        read = {s: tf.raw_ops.ReadVariableOp(resource=h, dtype=dtypes[s]) for s, h in handles.items()}
        for slot, tensor in read.items():
            tensor.set_shape(self._specs[slot].shape)
        return read

    def _without_donated(self, operands: Operands) -> Operands:
        return operands._replace(checkpoints=without(operands.checkpoints, self._specs))

    @functools.cached_property
    def _from_variables(self) -> Any:
        def from_variables(handles: Values, rest: Operands) -> Results:
            read = self._read(handles)
            for handle in () if self._compiled else handles.values():
                read = after([tf.raw_ops.DestroyResourceOp(resource=handle)], read)
            results = self._call(rest._replace(checkpoints=rest.checkpoints | read))
            for slot, handle in handles.items() if self._compiled else ():
                tf.raw_ops.AssignVariableOp(resource=handle, value=results.checkpoints[slot])
            return results._replace(checkpoints=without(results.checkpoints, handles))

        handles = dict.fromkeys(self._specs, tf.TensorSpec([], tf.resource))
        return _traced(from_variables, handles, self._without_donated(self._signature), xla=self._compiled)

    @functools.cached_property
    def _functions(self) -> tuple[Any, Any]:
        from_variables = self._from_variables

        def donating(operands: Operands) -> Results:
            handles = {slot: tf_values.anonymous_variable(operands.checkpoints[slot]) for slot in self._specs}
            results = from_variables(handles, self._without_donated(operands))
            return results._replace(checkpoints=results.checkpoints | self._read(handles))

        def plain(operands: Operands) -> Results:
            return self._call(operands)

        return _traced(donating, self._signature), _traced(plain, self._signature)


def _traced(function: Callable[..., Results], *specs: Any, xla: bool = False) -> Any:
    function.__name__ = Mark.KERNEL.value + function.__name__
    with tf.init_scope():
        return tf_functions.traced(function, *specs, xla=xla)

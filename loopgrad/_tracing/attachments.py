"""Takes what a library such as Keras hangs on tensors and layers into a traced call, and out again.

The library's own package fills the three tables.
"""

import itertools
from collections.abc import Callable

import tensorflow as tf

from loopgrad._base.tensors import Values, is_differentiable
from loopgrad._ir.program import Gradient
from loopgrad._tracing import reader
from loopgrad._tracing.escapes import Escape

# The attributes in which one tensor holds another, such as its mask.
attribute_names: list[str] = []
# The attributes in which an object collects tensors in a list, such as its losses.
list_names: list[str] = []
# By their types, the unary ops that the library looks for behind a tensor, such as a softmax.
sought_ops: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {}


def copy_attributes(source: object, target: tf.Tensor) -> None:
    for name in attribute_names:
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


class Attachments:
    """Those of the arguments or of the result of one call. Each gets a slot of its own."""

    def __init__(self) -> None:
        # The slot of each attached tensor, by that of its bearer and the attribute's name.
        self._attributes: dict[tuple[str, str], str] = {}
        self._last_ops: dict[str, str] = {}
        self._lists: dict[str, list[tf.Tensor]] = {}

    def taken(self, tensors: Values, with_gradients: bool) -> Values:
        """Return `tensors` and what is attached to them. A hand-written gradient would miss a float."""
        found = dict(tensors)
        for (slot, bearer), name in itertools.product(tensors.items(), attribute_names):
            tensor = getattr(bearer, name, None)
            if isinstance(tensor, tf.Tensor) and (with_gradients or not is_differentiable(tensor.dtype)):
                self._attributes[slot, name] = f"{slot} {name}"
                found[f"{slot} {name}"] = tensor
        return found

    def before_sought_ops(self, results: Values) -> Values:
        """Step back from each sought op that a result ends with. `restored` applies it outside the trace."""
        found = dict(results)
        for slot, tensor in results.items():
            is_sought = tf.is_symbolic_tensor(tensor) and tensor.op.type in sought_ops
            is_last = is_sought and not tensor.consumers()
            is_own = is_last and tensor.graph is tf.compat.v1.get_default_graph()
            if is_own and reader.gradient_of(tensor.op) is Gradient.BUILT_IN:
                found[slot], self._last_ops[slot] = tensor.op.inputs[0], tensor.op.type
        return found

    def take_list(self, escape: Escape) -> Values | None:
        """Move the body's tensors out of the list that holds `escape`, if it is one of the library's."""
        if escape.name not in list_names or escape.tensor.graph is not escape.graph:
            return None
        taken, kept = {}, []
        for tensor in escape.holder:
            if tf.is_symbolic_tensor(tensor) and tensor.graph is escape.graph:
                slot = f"{escape.name}{len(self._lists)}"
                taken[slot], self._lists[slot] = tensor, escape.holder
            else:
                kept.append(tensor)
        escape.holder[:] = kept
        return taken

    def restored(self, values: Values) -> Values:
        """Put each attachment among `values` back in its place."""
        keys = {slot: (op, values[slot].ref()) for slot, op in self._last_ops.items()}
        made = {(op, ref): sought_ops[op](ref.deref()) for op, ref in dict.fromkeys(keys.values())}
        values = values | {slot: made[key] for slot, key in keys.items()}
        for (slot, name), attached in self._attributes.items():
            if slot in values and attached in values:
                setattr(values[slot], name, values[attached])
        for slot, holder in self._lists.items():
            holder.append(values[slot])
        return values

    def removed_from(self, values: Values) -> list[tuple[str, str]]:
        """List the attributes that a function has cleared on its arguments, as Keras's attention does."""
        return [(slot, name) for slot, name in self._attributes if getattr(values[slot], name, None) is None]

"""Turns a program into a function of tensors, with loopgrad or with plain loops."""

import types

import numpy as np
import tensorflow as tf

import loopgrad
from fuzz.loops import LOOPS
from fuzz.ops import OPS, untouched
from fuzz.reference import Reference
from fuzz.wrappers import WRAPPERS

INPUTS = ("xs", "start", "w", "u", "square", "table", "wide", "matrices")
VARIABLES = ("variable", "embedding", "state", "masks")
_USES = {"linear": lambda y: y, "sine": tf.sin, "value": tf.stop_gradient}


def names_in(program):
    """Everything that the program refers to."""
    names = {*program.init, *program.carried, *program.outputs, *(["xs"] if "x" in program.over else [])}
    return names.union(*({*step.operands, *OPS[step.op].reads} for step in program.steps))


def _arrays(program):
    (rows, columns), depth = program.shape, max(program.length, 3)
    shapes = dict.fromkeys(("start", "w", "u", "variable", "state", "offsets"), (rows, columns))
    shapes |= dict.fromkeys(("table", "embedding", "masks"), (depth, rows, columns))
    shapes |= {
        "xs": (program.length, rows, columns),
        "square": (columns, columns),
        "wide": (rows, depth, columns),
        "matrices": (depth, columns, columns),
    }
    rng = np.random.default_rng(program.data_seed)
    arrays = {name: rng.uniform(-1, 1, shape) for name, shape in shapes.items()}
    arrays["matrices"] = 0.1 * arrays["matrices"] + np.diag(1.0 + np.arange(columns))
    # These ignore the data's seed, so that another seed changes the inputs and not the body.
    arrays["offsets"] = np.random.default_rng(program.shape).uniform(-0.5, 0.5, program.shape)
    return arrays | {"gain": np.float64(program.gain), "position": np.float32(program.position)}


class Call:
    """A program with fresh inputs and variables.

    Args:
      program: What to run.
      lib: loopgrad, or None for the reference.
      kept: Where ops keep objects from one call of a sequence to the next.
    """

    def __init__(self, program, lib=None, kept=None):
        self._program, self._kept = program, {} if kept is None else kept
        self._lib = lib or Reference(self._empty_outputs)
        self._arrays, used = _arrays(program), names_in(program)
        self.args = [tf.constant(self._arrays[name]) for name in program.watched]
        self.variables = {
            name: tf.Variable(self._arrays[name], trainable=name != "masks")
            for name in VARIABLES
            if name in used
        }
        self.trainable = {name: variable for name, variable in self.variables.items() if variable.trainable}
        closed = sorted(used.intersection([*INPUTS, "gain", "position"]).difference(program.watched))
        self._closed = {name: tf.constant(self._arrays[name]) for name in closed}
        self.function = untouched(self._run)

    def _empty_outputs(self):
        return [tf.zeros([0, *shape], tf.float64) for shape in self._program.output_shapes]

    def _run(self, *args):
        program, is_plain = self._program, isinstance(self._lib, Reference)
        closed = self._closed
        if "v1" in program.traits:
            closed = {name: tf.constant(self._arrays[name]) for name in closed}
        if is_plain and not tf.executing_eagerly():
            # Unrolling needs the length.
            args = [tf.ensure_shape(arg, like.shape) for arg, like in zip(args, self.args)]
        scope = closed | dict(zip(program.watched, args)) | self.variables
        scope |= {name: getattr(program, name) for name in ("number", "index", "keyword", "data_seed")}
        scope |= dict(zip(("rows", "columns"), program.shape), offsets=self._arrays["offsets"])
        scope |= {"lib": self._lib, "is_plain": is_plain, "kept": self._kept}

        def body(carries, given):
            return _body(program, scope | given | {f"h{k}": carry for k, carry in enumerate(carries)})

        init = [scope[name] for name in program.init]
        results = LOOPS[program.loop].call(self._lib, program, scope.get("xs"), init, body)
        return [_USES[use](y) for y, use in zip(results, program.uses, strict=True) if use != "dropped"]


def _body(program, values):
    scope = types.SimpleNamespace(**values, is_chunked="chunks" in program.traits)
    for number, step in enumerate(program.steps):
        values[step.name] = _evaluate(step, scope, [values[name] for name in step.operands])
        if (program.data_seed // 24 + number) % 6 == 0:
            values[step.name] = loopgrad.keep(values[step.name])
    outputs = [values[name] for name in program.outputs]
    if "chunks" in program.traits:
        chunk = tf.shape(values[program.over[0]])[0]
        outputs = [y if y.shape.rank == 3 else tf.broadcast_to(y, [chunk, *program.shape]) for y in outputs]
    if program.scalar and outputs:
        outputs[0] = tf.reduce_sum(outputs[0], [-2, -1])
    return [values[name] for name in program.carried], outputs


def _evaluate(step, scope, operands):
    op = OPS[step.op]

    def nested(wrappers, *first):
        if not wrappers:
            return op.apply(scope, *[*first, *operands[1:]][: op.arity])
        return WRAPPERS[wrappers[0]].apply(scope, lambda a: nested(wrappers[1:], a), *first)

    return nested(step.within, *operands[:1])

"""The kinds of loop: how each draws its options, and how it is called.

A call takes the library, the program, `xs`, the first carries and `body(carries, given) -> (carries,
outputs)`, where `given` holds what `program.over` names. It returns the last carries and then the outputs.
"""

import dataclasses
import tempfile
from collections.abc import Callable

import forcing
import tensorflow as tf
from forcing import forced
from harness import REDUCERS

import loopgrad
from fuzz.ops import OPS, untouched


@dataclasses.dataclass(frozen=True)
class Loop:
    call: Callable
    # Takes a random.Random and the number of outputs.
    draw_options: Callable
    weight: float
    has_carries: bool


def _jit_compile(rng):
    return {"jit_compile": rng.choices(["auto", False, True], [6, 3, 1])[0]}


def _map_options(rng, _):
    return _jit_compile(rng) | {"chunk_size": rng.choice([None, None, None, None, 1, 2, 3, 4])}


def _reduce_options(rng, outputs):
    names = rng.choices(["sum", *REDUCERS], [5, *[1] * len(REDUCERS)], k=outputs)
    return _map_options(rng, outputs) | {"reduction": names}


def _checkpoints(rng):
    return {"checkpoints": rng.choice(["auto", "auto", "all", 1, 2, 3])}


def _scan_options(rng, _):
    return _jit_compile(rng) | _checkpoints(rng) | {"reverse": rng.random() < 0.3}


def _while_options(rng, _):
    # "stop" says whether the condition, maximum_iterations or both end the loop.
    form = {"stop": rng.choice(["cond", "cap", "both"]), "arrays": rng.random() < 0.4}
    return _jit_compile(rng) | _checkpoints(rng) | form


def _over(program, xs):
    if program.over == ("i",):
        return program.length
    return (xs,) if program.over == ("x",) else (tf.range(tf.shape(xs)[0]), xs)


def _given(program, argument):
    return {"i": argument} if program.over == ("i",) else dict(zip(program.over, argument))


def _independent(name):
    def call(lib, program, xs, _, body):
        step = untouched(lambda argument: body((), _given(program, argument))[1])
        return getattr(lib, name)(step, _over(program, xs), **program.options)

    return call


def _offload(program):
    """It follows from the data's seed, so that a seed stands for the same body with and without."""
    place = {0: "host", 1: tempfile.gettempdir()}.get(program.data_seed // 4 % 6)
    return {} if place is None or "xla" in program.mode else {"offload": place}


def _is_stateless(program):
    ops = [OPS[step.op] for step in program.steps]
    return not any({"state", "masks"}.intersection(op.reads) for op in ops)


def is_reversed_by_inverse(program):
    return program.loop == "scan" and program.data_seed % 5 == 3 and _is_stateless(program)


def is_fixed_point(program):
    """Unrolling a custom gradient that is not linear does not give the implicit one."""
    is_plain = _is_stateless(program) and not any(OPS[step.op].custom_gradient for step in program.steps)
    return program.loop == "recompute" and program.data_seed % 2 == 1 and is_plain


def _scan(lib, program, xs, init, body):
    step = untouched(lambda carries, argument: body(carries, _given(program, argument)))
    if is_reversed_by_inverse(program):
        return _coupled(lib, program, _over(program, xs), init, step)
    carries, outputs = lib.scan(step, init, _over(program, xs), **program.options, **_offload(program))
    return [*carries, *outputs]


def _coupled(lib, program, over, init, step):
    """Two sets of carries, each of which in turn is pushed by the step of the other."""

    def pushed(carries, pushes, sign):
        return [carry + sign * 0.3 * tf.sin(push) for carry, push in zip(carries, pushes)]

    def forwards(pair, argument):
        pushes, outputs = step(pair[1], argument)
        return (pair[1], pushed(pair[0], pushes, 1)), outputs

    def backwards(pair, argument):
        return pushed(pair[1], step(pair[0], argument)[0], -1), pair[0]

    start = init, [tf.cos(carry) for carry in init]
    (_, carries), outputs = lib.scan(
        untouched(forwards), start, over, inverse=untouched(backwards), **program.options
    )
    return [*carries, *outputs]


def _while_loop(lib, program, xs, init, body):
    """Its outputs are written to TensorArrays, or else added up in carries."""
    options, length = program.options | _offload(program), program.length
    stop, arrays = options.pop("stop"), options.pop("arrays") and length > 0
    # Under XLA, "all" needs a bound.
    if stop != "cond" or ("xla" in program.traits and options.get("checkpoints") == "all"):
        options["maximum_iterations"] = length if stop == "cap" else length + 3

    def array(shape):
        return tf.TensorArray(tf.float64, length, element_shape=shape, clear_after_read=False)

    def step(i, carries, totals, source):
        given = {"i": i}
        if "x" in program.over and length:
            given["x"] = source[0].read(i) if arrays else xs[i]
        elif "x" in program.over:
            given["x"] = tf.reduce_sum(xs, 0)
        carries, outputs = body(carries, given)
        totals = [total.write(i, y) if arrays else total + y for total, y in zip(totals, outputs)]
        return i + 1, carries, totals, source

    end = 100 if stop == "cap" else length
    # From the square, loopgrad reads no length.
    cond = untouched(lambda i, *_: i < end if program.data_seed % 2 else i * i < end * end)

    def run(while_loop, **options):
        totals = [array(shape) if arrays else tf.zeros(shape, tf.float64) for shape in program.output_shapes]
        source = [array(program.shape).unstack(xs)] if arrays and "x" in program.over else []
        _, carries, totals, _ = while_loop(
            cond, untouched(step), (tf.constant(0), init, totals, source), **options
        )
        return [*carries, *(total.stack() if arrays else total for total in totals)]

    if lib is not loopgrad or not is_converted(program):
        return run(lib.while_loop, **options)
    bound = options.pop("maximum_iterations", None)
    with forced(forcing.settings, "converting"):
        return lib.convert(untouched(lambda: run(tf.while_loop, maximum_iterations=bound)), **options)()


def is_converted(program):
    """Whether its loop is a `tf.while_loop` under `convert`.

    That is a `tf.function` with a loop of fixed shapes, where TensorFlow has no forward mode for arrays.
    """
    is_possible = program.loop == "while_loop" and not program.traits & {"forward", "unknown shapes"}
    return is_possible and program.data_seed // 2 % 2 == 1


def _recompute(lib, program, xs, init, body):
    given = {name: tf.constant(1) if name == "i" else tf.reduce_sum(xs, 0) / 2 for name in program.over}

    def contraction(carries):
        return [tf.cos(first) + 0.01 * tf.sin(new) for first, new in zip(init, body(carries, given)[0])]

    if is_fixed_point(program):
        carries = lib.fixed_point(untouched(contraction), [tf.cos(first) for first in init])
        return [*carries, *lib.recompute(untouched(body))(carries, given)[1]]
    carries, outputs = lib.recompute(untouched(body))(init, given=given)
    return [*carries, *outputs]


LOOPS = {
    "reduce_loop": Loop(_independent("reduce_loop"), _reduce_options, 6, has_carries=False),
    "map_loop": Loop(_independent("map_loop"), _map_options, 3, has_carries=False),
    "scan": Loop(_scan, _scan_options, 5, has_carries=True),
    "while_loop": Loop(_while_loop, _while_options, 2.5, has_carries=True),
    "recompute": Loop(_recompute, lambda rng, _: {}, 1.5, has_carries=True),
}

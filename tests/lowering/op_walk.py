"""Runs many cases under XLA in one function, as a compiled loop would, and each on TensorFlow's kernels."""

import dataclasses
import functools
import types

import numpy as np
import tensorflow as tf

from loopgrad._base.target import Target
from loopgrad._emitting import nodes
from loopgrad._emitting.frame import Effects, Frame, Handle
from loopgrad._ir.pruning import pruned
from loopgrad._tracing.reader import Reader
from loopgrad._xla.passes import Mode, lowered

SIDE = 24
INDICES = [
    (2, [3, 0, 3, 1, 3]),
    (-1, [0, 1, -1, 2, 1]),
    (5, [0, 4, 1, 5, 2]),
    (6, [0, 6, 1, 1, 2]),
    (-7, [1, -(2**32), 1, 0, -9]),
    (2**31 - 1, [0, 2**32 + 1, 1, 3, 2]),
]


def edges(dtype):
    if dtype.is_bool:
        return np.array([False, True])
    if dtype.is_integer:
        ends = [dtype.min, dtype.min + 1, dtype.max, dtype.max - 1, dtype.max // 2 + 1]
        small = [0, 1, 2, 3, 6, 7, 8, 31, 32, 63, 64, 100, *([] if dtype.is_unsigned else [-1, -2, -3, -7])]
        return np.array(ends + small, dtype.as_numpy_dtype)
    real = dtype.real_dtype
    most = float(real.max)
    sizes = [0, np.inf, 1, 2.5, most / 3.3, most**0.6, most**-0.45, 0.5, 2, 100]
    return np.array([np.nan, 6, 3, 0.1, *sizes, *(-float(size) for size in sizes)])


def tame(tensor):
    """Without the numbers whose products overflow or not by the order in which a kernel takes them."""
    values = tensor.numpy()
    size, bound = np.abs(values.astype(complex)), 30 if tensor.dtype == tf.float16 else 1e6
    wild = np.isfinite(size) & (size != 0) & ((size > bound) | (size < 1 / bound))
    return tf.constant(np.where(wild, np.ones_like(values), values))


def scenarios(dtype):
    """Sets of inputs that all have the same shapes, by name."""
    rng, special = np.random.default_rng(0), edges(dtype)

    def ordinary(scale):
        if dtype.is_integer or dtype.is_bool:
            return lambda n: rng.integers(0 if dtype.is_bool else 1, 2 if dtype.is_bool else scale + 2, n)
        return lambda n: rng.normal(size=n) * scale

    def sprinkled(values, share):
        return lambda n: np.where(
            rng.random(n) < share, rng.choice(values, n), ordinary(1)(n).astype(values.dtype)
        )

    def inputs(draw, grid=None, indices=INDICES[0]):
        def tensor(*shape, flat=None):
            count = int(np.prod(shape))
            flat = draw(count) if flat is None else flat
            if dtype.is_complex:
                # Libraries disagree on what a number means of which neither part is finite.
                other = np.where(np.isfinite(flat), draw(count), 0.5)
                flat = np.stack([flat, other], -1).astype(float).view(complex)
            return tf.constant(flat.reshape(shape).astype(dtype.as_numpy_dtype))

        x, y = (None, None) if grid is None else np.meshgrid(*(np.resize(side, SIDE) for side in grid))
        i, ids = indices
        found = {
            "x": tensor(SIDE**2, flat=None if x is None else x.ravel()),
            "y": tensor(SIDE**2, flat=None if y is None else y.ravel()),
            "m": tensor(6, 4),
            "n": tensor(6, 4),
            "row": tensor(4),
            "scalar": tensor(),
            "image": tensor(2, 6, 6, 2),
            "mask": tf.constant(rng.random(SIDE**2) < 0.5),
            "i": tf.constant(i, tf.int32),
            "ids": tf.constant(np.int64(ids)),
            "pairs": tf.constant(np.int64([ids, [1, 2, 1, 0, 1]]).T),
        }
        return found | {f"tame_{name}": tame(found[name]) for name in "xy"}

    found = {"ordinary": inputs(ordinary(1))}
    found |= {f"indices {k}": inputs(ordinary(1), indices=INDICES[k]) for k in range(1, len(INDICES))}
    found["large"] = inputs(ordinary(30))
    if dtype.is_integer or dtype.is_bool:
        found["edges"] = inputs(sprinkled(special, 0.5), (special, special))
        found["no zero"] = inputs(sprinkled(special[special != 0], 0.5), (special, special[special != 0]))
        found["no negative"] = inputs(ordinary(3), (special, special[special >= 0]))
        return found
    found["small"] = inputs(ordinary(1e-2 if dtype.size == 2 else 1e-5))
    found["ties"] = inputs(sprinkled(np.array([0.0, -0.0, 1.0, -1.0]), 1))
    found["edges"] = inputs(ordinary(1), (special, special))
    for name, values in {"nan": [np.nan], "-inf": [-np.inf], "inf": [np.inf, -np.inf, 0]}.items():
        found[f"some {name}"] = inputs(sprinkled(np.array(values), 0.04))
        found[f"much {name}"] = inputs(sprinkled(np.array(values), 0.6))
    return found


def programs(cases, inputs, variable):
    """A program for each case. Its inputs are those of `inputs`, and then the variable if any uses it."""
    outputs = []

    def run(*tensors):
        for k, case in enumerate(cases):
            with tf.name_scope(f"case{k}"):
                results = case(types.SimpleNamespace(**dict(zip(inputs, tensors)), variable=variable))
                outputs.append(tuple(result.name for result in tf.nest.flatten(results)))

    whole = Reader().whole(tf.function(run, autograph=False).get_concrete_function(*inputs.values()).graph)
    parts = {f"case{k}": [] for k in range(len(cases))}
    for node in whole.nodes:
        parts.get(node.name.removeprefix("gradient_tape/").partition("/")[0], []).append(node)
    return [
        pruned(dataclasses.replace(whole, nodes=tuple(own), outputs=names), range(len(names)))
        for own, names in zip(parts.values(), outputs)
    ]


def replayed(programs, names, compiled=True):
    """A function from inputs to each program's results and whether its checks held."""
    mode, target = Mode.COMPILED | Mode.CHECKED if compiled else Mode.GRAPH, Target.current()

    def step(inputs):
        found = []
        for program in programs:
            frame = Frame({}, Effects({"variable": inputs["m"]}, {}, {}, (inputs["true"],)), {}, compiled)
            arguments = [*(inputs[name] for name in names), Handle("variable")]
            results = nodes.emit(lowered(program, mode, target), arguments, frame)
            found.append((results, *frame.effects.checks_passed))
        return found

    @tf.function(jit_compile=compiled, autograph=False)
    def run(inputs):
        """As a loop of one step. XLA would take an index that is an argument for a constant."""
        zeros = functools.cache(lambda spec: tf.zeros(spec.shape, spec.dtype))
        inputs = inputs | {"true": tf.constant(True)}
        start = [([zeros(p.value_specs[name]) for name in p.outputs], inputs["true"]) for p in programs]
        return tf.while_loop(
            lambda i, _: tf.equal(i, inputs["i"]),
            lambda i, _: (i + 1, step(inputs | {"i": i})),
            (inputs["i"], start),
        )[1]

    return run


def on_kernels(case, inputs, variable):
    """The results of TensorFlow's own kernels, or None if they raise."""
    variable.assign(inputs["m"])
    try:
        return tf.nest.flatten(case(types.SimpleNamespace(**inputs, variable=variable)))
    except (tf.errors.InvalidArgumentError, tf.errors.InternalError):
        return None


RELATIVE = {tf.float16: 4e-3, tf.bfloat16: 3e-2, tf.float32: 3e-6, tf.float64: 1e-13}


def mismatches(got, want, floor=0.0, signs=False):
    """Where two results differ by more than rounding. `floor` is the size of terms that cancel."""
    dtype, got, want = want.dtype, got.numpy(), want.numpy()
    if np.shape(got) != np.shape(want):
        return np.array(True)
    if not (dtype.is_floating or dtype.is_complex):
        return got != want
    got, want = (np.asarray(t).astype(complex if dtype.is_complex else float) for t in (got, want))
    # Results near the least normal number may be flushed to zero.
    least = 1e-300 if dtype.real_dtype == tf.float64 else 2e-7 if dtype == tf.float16 else 1e-36
    with np.errstate(all="ignore"):
        close = np.abs(got - want) <= RELATIVE[dtype.real_dtype] * np.maximum(np.abs(want), floor) + least
    same = np.where(np.isfinite(want), close, (got == want) | (np.isnan(got) & np.isnan(want)))
    if dtype.is_complex:
        same |= ~np.isfinite(got) & ~np.isfinite(want)
    if signs:
        same &= (want != 0) | (np.signbit(got.real) == np.signbit(want.real))
    return ~same

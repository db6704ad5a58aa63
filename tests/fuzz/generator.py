"""From a seed to a sequence of calls: a program, and perhaps the same with one thing changed."""

import dataclasses
import random

from fuzz.interpreter import INPUTS, names_in
from fuzz.loops import LOOPS
from fuzz.modes import MODES
from fuzz.ops import OPS
from fuzz.program import Program, Step
from fuzz.wrappers import WRAPPERS

_SHAPES = [(2, 2), (3, 2), (2, 3), (4, 3), (4, 2)]
_LENGTHS = [0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 6, 7, 8, 8]
_CLOSURES = ["w", "u"]
_OPTIONAL = ("chunk_size", "reduction", "checkpoints", "reverse")


def calls_for(seed):
    rng = random.Random(seed)
    first = _program(rng)
    if rng.random() < 0.2:
        first = _stripped(rng, first)
    first = _within_tensorflow(first)
    # A second call tests most where the body holds a constant that a cache could keep.
    constants = sorted(names_in(first) & CHANGES.keys())
    if rng.random() > (0.5 if constants else 0.12):
        return [first]
    general = sorted(CHANGES.keys() - {name for op in OPS.values() for name in op.reads})
    for _ in range(20):
        field = rng.choice(constants if constants and rng.random() < 0.8 else general)
        second = dataclasses.replace(first, **{field: CHANGES[field](rng, first)})
        if second != first and _is_defined(second):
            return [first, second]
    return [first, first]


def _pick(rng, table, traits=frozenset()):
    names = [name for name, entry in table.items() if traits.isdisjoint(getattr(entry, "unless", ()))]
    return rng.choices(names, [table[name].weight for name in names])[0]


def _program(rng):
    mode, loop = _pick(rng, MODES), _pick(rng, LOOPS)
    order = rng.choices([1, 2, 3], [72, 27, 1 if mode == "eager" else 0])[0]
    init = rng.choices(["start", "start", *_CLOSURES], k=rng.choice([1, 1, 1, 2, 2, 3]))
    init = init if LOOPS[loop].has_carries else []
    output_count = rng.choice([0, 1, 1, 1, 2] if init else [1, 1, 2])
    options = LOOPS[loop].draw_options(rng, output_count)
    over = rng.choice([("i",), ("x",), ("i", "x"), ("i", "x")])
    traits = _traits(mode, order, options, over)

    carries = [f"h{k}" for k in range(len(init))]
    arguments = [*carries, *(name for name in over if name == "x")]
    steps = _steps(rng, arguments, traits)
    made = [step.name for step in steps]

    def result(is_first):
        if is_first and rng.random() < 0.8:
            return made[-1]
        return rng.choice(made if rng.random() < 0.55 else [*arguments, *_CLOSURES])

    outputs = tuple(result(k == 0) for k in range(output_count))
    carried = [result(k == 0 and rng.random() < 0.6) for k in range(len(carries))]
    if len(carries) > 1 and rng.random() < 0.3:
        carried = [*carries[1:], rng.choice([carries[0], made[-1]])]
    program = Program(
        mode=mode,
        order=order,
        traits=traits,
        as_if_large=rng.random() < 0.5,
        verifying=rng.random() < 0.15,
        in_pieces=len(steps) % 3 == 0,
        as_if_gpu=len(steps) % 5 == 3,
        loop=loop,
        options=options,
        length=rng.choice(_LENGTHS),
        shape=rng.choice(_SHAPES),
        over=over,
        init=tuple(init),
        steps=steps,
        carried=tuple(carried),
        outputs=outputs,
        scalar=rng.random() < 0.2,
        uses=(),
        watched=(),
        **{name: CHANGES[name](rng, None) for name in _CONSTANTS},
    )
    program = dataclasses.replace(program, uses=_uses(rng, program), watched=_watched(rng, program))
    return program if _is_defined(program) else dataclasses.replace(program, length=1)


def _stripped(rng, program):
    """With default options, one output, one watched input, and a second derivative if the ops have one.

    Some faults show only where a value has no other use, and a full program nearly always gives it one.
    """
    options = {name: value for name, value in program.options.items() if name not in _OPTIONAL}
    has_second = all("higher order" not in OPS[step.op].unless for step in program.steps)
    order = 2 if has_second and "forward" not in program.traits and rng.random() < 0.6 else program.order
    traits = _traits(program.mode, order, options, program.over)
    program = dataclasses.replace(
        program, options=options, order=order, traits=traits, outputs=program.outputs[:1], scalar=False
    )
    used = [name for name in INPUTS if name in names_in(program)]
    last = [name for name in program.steps[-1].operands if name in INPUTS]
    return dataclasses.replace(
        program, uses=_uses(rng, program), watched=(rng.choice(last or used or ["w"]),)
    )


def _within_tensorflow(program):
    """Under XLA, TensorFlow has no second derivative of a gather of rows in a branch."""
    if not {"xla", "higher order"} <= program.traits:
        return program

    def unbranched(step):
        within = tuple(name for name in step.within if not name.startswith(("cond", "switch_case")))
        return dataclasses.replace(step, within=within) if step.op in ("gather", "variable[i]") else step

    return dataclasses.replace(program, steps=tuple(map(unbranched, program.steps)))


def _traits(mode, order, options, over):
    holds = {
        "xla": options.get("jit_compile") is True,
        "higher order": order > 1,
        "chunks": options.get("chunk_size") is not None,
        "no index": "i" not in over,
    }
    return frozenset([*MODES[mode].traits, *(trait for trait in holds if holds[trait])])


def _steps(rng, arguments, traits):
    steps = []
    for k in range(rng.choice([1, 1, 2, 2, 2, 3, 3, 4])):
        within = tuple(_pick(rng, WRAPPERS, traits) for _ in range(rng.choices([0, 1, 2], [84, 15, 1])[0]))
        # A draw's mask is recorded once a step, so a second one would overwrite it.
        repeated = within or any("masks" in OPS[step.op].reads for step in steps)
        op = _pick(rng, OPS, traits | {"nested"} if repeated else traits)
        # Most first operands continue the chain, so that few steps are dead.
        chain = [steps[-1].name] if steps else arguments or _CLOSURES
        anything = [*arguments, *_CLOSURES, *(step.name for step in steps)]
        count = max(OPS[op].arity, bool(within))
        operands = [rng.choice(anything if j or rng.random() < 0.2 else chain) for j in range(count)]
        steps.append(Step(f"t{k}", op, tuple(operands), within))
        if not OPS[op].arity and k and rng.random() < 0.8:
            steps.append(Step(f"m{k}", rng.choice(["sin_plus", "multiply"]), (chain[0], f"t{k}")))
    # A bias or a residual hands its cotangent on untouched, so the gradient has an input as an output.
    if rng.random() < 0.25:
        steps.append(Step("y", "add", (steps[-1].name, rng.choice([*arguments, *_CLOSURES]))))
    return tuple(steps)


def _uses(rng, program):
    count = len(program.carried) + len(program.outputs)
    uses = rng.choices(["linear", "sine", "value", "dropped"], [5, 3, 1, 1], k=count)
    uses[rng.randrange(count)] = rng.choice(["linear", "sine"])
    return tuple(uses)


def _watched(rng, program):
    used, share = names_in(program), rng.choice([0.4, 0.85, 1])
    watched = tuple(name for name in INPUTS if rng.random() < (share if name in used else 0.03))
    return watched or (rng.choice([name for name in INPUTS if name in used] or ["w"]),)


def _is_defined(program):
    """Only a sum of no steps is finite."""
    return program.length > 0 or set(program.options.get("reduction", ())) <= {"sum"}


def _other_options(rng, program):
    """Changes one, and keeps the traits that the body was drawn for."""
    drawn = LOOPS[program.loop].draw_options(rng, len(program.outputs))
    options = program.options | dict(rng.sample(list(drawn.items()), min(1, len(drawn))))
    fits = _traits(program.mode, program.order, options, program.over) == program.traits
    return options if fits else program.options


_CONSTANTS = {
    "data_seed": lambda rng, _: rng.randrange(1000),
    "gain": lambda rng, _: rng.choice([0.0, 1.0, -0.5, 0.75]),
    "position": lambda rng, _: rng.choice([0.0, 1.0, 2.0]),
    "number": lambda rng, _: rng.choice([0.0, 1.0, 0.5, 0.75]),
    "index": lambda rng, _: rng.choice([0, 1, 2, -1]),
    "keyword": lambda rng, _: rng.choice(["scale", "shift"]),
}
# How to draw another value for a field of a program.
CHANGES = _CONSTANTS | {
    "length": lambda rng, _: rng.choice(_LENGTHS),
    "shape": lambda rng, _: rng.choice(_SHAPES),
    "watched": _watched,
    "uses": _uses,
    "options": _other_options,
}

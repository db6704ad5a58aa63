"""A program as plain data, and its listing."""

import dataclasses
import itertools


@dataclasses.dataclass(frozen=True)
class Step:
    """`name = op(*operands)`, nested in the wrappers of `within`, outermost first."""

    name: str
    op: str
    operands: tuple[str, ...]
    within: tuple[str, ...] = ()

    def __str__(self):
        nesting = "".join(f" in {wrapper}" for wrapper in reversed(self.within))
        return f"{self.name} = {self.op}({', '.join(self.operands)}){nesting}"


@dataclasses.dataclass(frozen=True)
class Program:
    """One call of one loop. Every named value is a float64 matrix of `shape`, or a chunk of those."""

    mode: str
    order: int
    # Any of "xla", "forward", "higher order", "v1", "unknown shapes", "in control flow", "run twice",
    # "chunks" and "no index".
    traits: frozenset[str]
    as_if_large: bool
    verifying: bool
    in_pieces: bool
    as_if_gpu: bool

    loop: str
    options: dict
    length: int
    shape: tuple[int, int]
    # The body gets "i", the step's index; "x", a slice of `xs`; or both.
    over: tuple[str, ...]
    # The inputs that the carries h0, h1, ... start as.
    init: tuple[str, ...]
    steps: tuple[Step, ...]
    carried: tuple[str, ...]
    outputs: tuple[str, ...]
    # Whether the first output is summed to a scalar in the body.
    scalar: bool

    # For each of the loop's results: "linear" or "sine" in the loss, "value" only, or "dropped".
    uses: tuple[str, ...]
    # These inputs are arguments. The others are closed over as eager tensors.
    watched: tuple[str, ...]
    data_seed: int
    # Small eager tensors that ops close over. `position` is cast to an index.
    gain: float
    position: float
    # Python values that ops close over.
    number: float
    index: int
    keyword: str

    @property
    def output_shapes(self):
        return [() if self.scalar and not k else self.shape for k in range(len(self.outputs))]

    def __str__(self):
        settings = [x for x in ("as_if_large", "verifying", "in_pieces", "as_if_gpu") if getattr(self, x)]
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        carries = [f"h{k}={name}" for k, name in enumerate(self.init)]
        outputs = [f"sum({y})" if self.scalar and not k else y for k, y in enumerate(self.outputs)]
        constants = ("shape", "data_seed", "gain", "position", "number", "index", "keyword")
        lines = [
            ", ".join([f"mode {self.mode!r}", f"order {self.order}", *settings]),
            ", ".join(f"{name}={getattr(self, name)!r}" for name in constants),
            f"watch {', '.join(self.watched)}",
            f"{self.loop}({', '.join([f'length={self.length}', *options])})",
            f"    body({', '.join([*carries, *self.over])}):",
            *(f"        {step}" for step in self.steps),
            f"        return carries ({', '.join(self.carried)}), outputs ({', '.join(outputs)})",
            f"use the results as {', '.join(self.uses)}",
        ]
        return "\n".join(lines)


def listing(calls):
    """The first call in full, and what each later one changes."""
    lines = [str(calls[0])]
    for before, after in itertools.pairwise(calls):
        changed = [f"{name}={value!r}" for name, value in vars(after).items() if value != vars(before)[name]]
        lines.append(f"call again with {', '.join(changed) or 'no change'}")
    return "\n".join(lines)

"""Cuts long chains of elementwise ops.

XLA's CPU code repeats such a chain within each result that it leads to. With a gradient for each of many
variables, the code and the time to compile it grow with the square of their number.
"""

import collections
import functools
import operator

from loopgrad._ir import ops
from loopgrad._ir.program import Program
from loopgrad._transforms.rewriting import with_barriers

# If XLA would repeat this many ops of a step, its chains are cut at this length.
_REPEATED_OPS, _LONGEST_CHAIN = 1000, 24


def cut(program: Program) -> Program:
    """Put a barrier into each long chain, if XLA would repeat many ops."""
    repeated = _chains(program, len(program.nodes) + 1)[0]
    if repeated < _REPEATED_OPS:
        return program
    return with_barriers(program, _chains(program, _LONGEST_CHAIN)[1])


def _chains(program: Program, longest: int) -> tuple[int, set[str]]:
    """With chains cut at this length: how many more ops the results hold than the program, and the cuts."""
    uses = collections.Counter(name for node in program.nodes for name in set(node.inputs))
    # Each op of a chain is a bit of a number. Sets would take time with the square of a long chain's length.
    chains = collections.defaultdict[str, int](int)
    ends, cuts = list(program.outputs), set()
    for number, node in enumerate(program.nodes):
        if not ops.has(node, ops.ELEMENTWISE | ops.RESHAPES) or node.type == ops.BARRIER:
            ends += node.inputs
            continue
        name, is_free = node.outputs[0], ops.has(node, ops.ALIASES) or node.type == ops.FENCE
        own = 0 if is_free else 1 << number
        chain = functools.reduce(operator.or_, (chains[operand] for operand in node.inputs), own)
        if chain.bit_count() >= longest and uses[name] > 1 and node.specs[0].dtype.is_floating:
            cuts.add(name)
        else:
            chains[name] = chain
    return sum(chains[name].bit_count() for name in set(ends)) - len(program.nodes), cuts

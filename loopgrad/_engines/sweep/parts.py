"""Takes a large chunk in parts, where no result can tell. Tiles do the same for steps with no products."""

import dataclasses
from collections.abc import Collection, Sequence

from loopgrad._engines.accumulators.basic import Accumulator, Stack, Sum
from loopgrad._ir import ops, rows, sizes
from loopgrad._ir.rows import Role
from loopgrad._ir.step import Step
from loopgrad._planning.target import Target


def smaller_step(
    step: Step, sliced: Collection[str], accumulators: Sequence[Accumulator], chunk: int, target: Target
) -> tuple[Step, int] | None:
    """The step for a part of a chunk, and the size of that part."""
    program, specs = step.program, step.program.value_specs
    if chunk < 2 * target.fewest_product_rows or not any(
        ops.has(node, ops.PRODUCT) for node in program.nodes
    ):
        return None
    if (roles := rows.roles(program, sliced, chunk)) is None:
        return None
    wanted = {a.slot: {Sum: Role.ADDED, Stack: Role.ROWS}.get(type(a)) for a in accumulators}
    if any(name and roles[name] is not wanted.get(slot) for slot, name in zip(step.outputs, program.outputs)):
        return None
    room = target.parted_caches * target.cached_bytes
    # What does not depend on the rows would be computed again for each part.
    computed = (node for node in program.nodes if node.inputs and not ops.has(node, ops.ALIASES))
    repeated = (
        n
        for node in computed
        if node.kind is ops.Kind.PURE
        for n in node.outputs
        if roles.get(n) is Role.WHOLE
    )
    if any(sizes.size(specs[name]) > room // 2 for name in repeated):
        return None
    row_bytes = (
        max((sizes.size(specs[name]) for name in roles if roles[name] is Role.ROWS), default=0) // chunk
    )
    sizes_that_divide = [size for size in range(target.fewest_product_rows, chunk + 1) if chunk % size == 0]
    size = max((size for size in sizes_that_divide if size * row_bytes <= room), default=sizes_that_divide[0])
    return (
        (dataclasses.replace(step, program=rows.resized(program, roles, size)), size)
        if size < chunk
        else None
    )

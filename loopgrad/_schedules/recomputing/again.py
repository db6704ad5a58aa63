"""Writes a schedule in which some buffers do not wait for the gradient, but are made again when it asks."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import replace

from loopgrad._schedules.recomputing.run import Op, Repeat, Role, Run, Stretch


def without(run: Run, dropped: Collection[int], stretches: Iterable[Stretch] = ()) -> Run:
    """Give each gradient copies of the ops that make the `dropped` buffers, right before their first use."""
    return replace(_rewritten(run, dropped, None, stretches), levels=(*run.levels, frozenset(dropped)))


def offloaded(run: Run, moved: Collection[int], seconds_per_byte: float) -> Run:
    """Put these buffers away when the forward pass is done with them, and take them back for the gradient."""
    puts: dict[int, list[Op]] = {}
    for start, turn in itertools.pairwise([0, *run.turns]):
        uses = ((x, i) for i in range(start, turn) for x in run.ops[i].outputs + run.ops[i].inputs)
        for buffer, i in {run.buffers[value]: i for value, i in uses}.items():
            if buffer in moved and run.births[buffer] >= start:
                put = Op(run.ops[run.births[buffer]].number, (buffer,), (), 0, Repeat.NEVER, role=Role.PUT)
                puts.setdefault(i, []).append(put._replace(is_backward=run.ops[i].is_backward))
    # One buffer is being written, or is read ahead.
    moving = max((run.sizes[buffer] for buffer in moved), default=0)
    ops = (each for i, op in enumerate(run.ops) for each in (op, *puts.get(i, ())))
    with_puts = replace(run, ops=[op._replace(scratch=op.scratch + moving) for op in ops])
    return _rewritten(with_puts, moved, seconds_per_byte)


def _rewritten(
    run: Run, absent: Collection[int], seconds_per_byte: float | None, stretches: Iterable[Stretch] = ()
) -> Run:
    buffers, sizes, births = list(run.buffers), list(run.sizes), run.births
    ops, turns, turn = list[Op](), set(run.turns), 0
    # The values that this gradient has made again.
    versions: dict[int, int] = {}

    def is_missing(value: int) -> bool:
        return buffers[value] in absent and births[value] < turn and value not in versions

    def is_loaded(value: int) -> bool:
        return seconds_per_byte is not None and buffers[value] == value

    def make(op: Op, inputs: tuple[int, ...], role: Role) -> None:
        outputs = tuple(range(len(sizes), len(sizes) + len(op.outputs)))
        for old, new in zip(op.outputs, outputs):
            viewed = (version for x, version in zip(op.inputs, inputs) if buffers[x] == buffers[old])
            buffers.append(new if buffers[old] == old else buffers[next(viewed)])
            sizes.append(sizes[old])
            if buffers[old] in absent:
                versions.setdefault(old, new)
        ops.append(
            Op(
                op.number,
                inputs,
                outputs,
                op.seconds,
                Repeat.NEVER,
                True,
                op.scratch,
                (),
                role,
                op.overwrites,
            )
        )

    def make_again(values: list[int]) -> None:
        needed = set[int]()
        for value in values:
            if is_loaded(value) and value not in versions:
                seconds = 2 * sizes[value] * (seconds_per_byte or 0)
                make(run.ops[births[value]]._replace(outputs=(value,), seconds=seconds), (value,), Role.GET)
                # It names the buffer in `after`, since an input would hold it.
                ops[-1] = ops[-1]._replace(inputs=(), after=(value,))
            elif not is_loaded(value) and births[value] not in needed:
                needed.add(births[value])
                values += filter(is_missing, run.ops[births[value]].inputs)
        for op in map(run.ops.__getitem__, sorted(needed)):
            make(op, tuple(versions.get(value, value) for value in op.inputs), Role.COPY)

    for i, op in enumerate(run.ops):
        if i in turns:
            turn, versions = i, {}
        if turn and (stale := [x for x in op.inputs if buffers[x] in absent and births[x] < turn]):
            make_again([value for value in stale if value not in versions])
            op = op._replace(inputs=tuple(versions.get(value, value) for value in op.inputs))
        ops.append(op)
    return replace(run, ops=ops, buffers=buffers, sizes=sizes, stretches=(*run.stretches, *stretches))

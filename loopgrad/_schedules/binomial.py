"""Binomial checkpointing: the fewest body runs for a given number of stored carries.

Griewank and Walther, "Algorithm 799: Revolve" (2000). With s snapshots, and no step taken more than r
times, at most beta(s, r) = C(s + r, s) steps can be reversed.
"""

import math
from dataclasses import dataclass

from loopgrad._schedules.executor import Adjoint, Checkpoints, Executor, Int, LoopVars, State, to_end
from loopgrad._schedules.schedule import Forward, Layout, Schedule

# Recomputation is refused as ruinous when it passes both of these.
_RUINOUS_RUNS, _RUINOUS_REPEATS = 10**8, 100


def plain_steps(steps: int, snapshots: int) -> int:
    """p(n, s) = r n - C(s + r, s + 1): the undifferentiated steps that reversing n steps takes."""
    if snapshots == 1:
        return steps * (steps - 1) // 2
    repeats = 0
    while math.comb(snapshots + repeats, snapshots) < steps:
        repeats += 1
    return repeats * steps - math.comb(snapshots + repeats, snapshots + 1)


def stride(executor: Executor, steps: Int, snapshots: Int) -> Int:
    """How far from a checkpoint the next belongs, to reverse `steps` with `snapshots` that include its own.

    With r the least such that beta(s, r) >= n, the longest optimal first part is
    min(beta(s, r - 1), n - beta(s - 1, r - 1)), and beta(s - 1, r - 1) = beta(s, r - 1) - beta(s, r - 2).
    """
    n, s = executor.wide(steps), executor.wide(snapshots)
    # Beside large tensors, TensorFlow makes a variable of a sum of three terms, which fails in nested loops.
    more = s + 1
    _, before, last, _ = executor.loop(
        # With one snapshot the search would take n turns, and the answer is known.
        lambda r, before, last, reach: (reach < n) & (s > 1),
        lambda r, before, last, reach: (r + 1, last, reach, reach * (more + r) // (r + 1)),
        (executor.wide(1), executor.wide(0), executor.wide(1), more),
    )
    return executor.narrow(executor.where(s > 1, executor.minimum(last, n - last + before), n - 1))


def put(executor: Executor, vector: Int, size: int, index: Int, value: Int) -> Int:
    return executor.where((executor.range(size) <= index) & (executor.range(size) >= index), value, vector)


@dataclass(frozen=True)
class Binomial(Schedule):
    """For a length that is known when the loop starts.

    The checkpoints form a stack. Entry i is before step `positions[i]`, and is saved at `order[i]`.
    """

    snapshots: int
    overwrites = True

    def __str__(self) -> str:
        return f"binomial, {self.snapshots} checkpoints"

    def body_runs(self, steps: int) -> int | None:
        return plain_steps(steps + 1, self.snapshots)

    def is_ruinous(self, steps: int) -> bool:
        return plain_steps(steps + 1, self.snapshots) > max(_RUINOUS_RUNS, _RUINOUS_REPEATS * steps)

    def forward(self, executor: Executor, state: State, steps: Int) -> Forward:
        # This is the first descent of reversing n + 1 steps, of which the last does nothing.
        def descend(state: State, saved: Checkpoints, positions: Int, count: Int) -> LoopVars:
            position = executor.position(state)
            saved = executor.save(saved, count, state)
            state = executor.advance(state, stride(executor, steps + 1 - position, self.snapshots - count))
            return state, saved, put(executor, positions, self.snapshots, count, position), count + 1

        order = executor.range(self.snapshots)
        start = state, executor.reserve(state), order * 0, 0
        state, saved, positions, count = to_end(executor, descend, *start)
        return state, saved, {"positions": positions, "order": order, "count": count}

    def backward(
        self, executor: Executor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> LoopVars:
        """Differentiate so many `steps`, from that of the first checkpoint on."""
        first = layout.get("first", 0)

        def reverse(i: Int, adjoint: Adjoint, saved: Checkpoints, positions: Int, top: Int) -> LoopVars:
            step = first + i

            def descend(state: State, saved: Checkpoints, positions: Int, top: Int) -> LoopVars:
                # The first state is saved over itself, so that a kernel has the step only once.
                position, top = executor.position(state), top + 1
                saved = executor.save(saved, executor.take(layout["order"], top), state)
                ahead = stride(executor, step + 1 - position, self.snapshots - top)
                state = executor.advance(state, executor.minimum(ahead, step - position))
                return state, saved, put(executor, positions, self.snapshots, top, position), top

            state = executor.load(saved, executor.take(layout["order"], top), executor.take(positions, top))
            state, *stack = executor.loop(
                lambda state, *_: executor.position(state) < step, descend, (state, saved, positions, top - 1)
            )
            # The state before `step` itself is used at once, so it is not saved.
            return executor.reverse_step(adjoint, state), *stack

        start = adjoint, saved, layout["positions"], layout["count"] - 1
        adjoint, saved, *_ = executor.count_down(steps, reverse, *start, has_loop=True)
        return adjoint, saved

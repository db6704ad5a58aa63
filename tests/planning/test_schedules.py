"""Schedules, replayed on an executor of plain integers that checks every move."""

import functools

import numpy as np
import pytest

from loopgrad._schedules.binomial import Binomial, plain_steps
from loopgrad._schedules.online import Online
from loopgrad._schedules.reversible import Reversible
from loopgrad._schedules.segments import Counted, KeepAll, Periodic, Tapered, TwoLevel, best_period


class Simulator:
    """A state is its position, and the adjoint is the number of steps still to differentiate."""

    where, minimum, range, take = map(staticmethod, (np.where, np.minimum, np.arange, np.take))
    wide, narrow, position, argmin = map(staticmethod, (np.int64, np.int32, int, np.argmin))

    def __init__(self, schedule, steps):
        self.schedule, self.steps, self.runs, self.stores = schedule, steps, 0, []

    def loop(self, condition, body, variables):
        while condition(*variables):
            variables = body(*variables)
        return variables

    loop_over_segments = loop

    def count_down(self, count, body, *variables, most=None, has_loop=False):
        assert most is None or count <= most
        for i in reversed(range(count)):
            variables = body(i, *variables)
        return variables

    def sums_to_end(self, vector):
        return np.cumsum(vector[::-1])[::-1]

    def unfinished(self, state):
        return state < self.steps

    def advance(self, state, count):
        assert count >= 0
        count = min(int(count), self.steps - state)
        self.runs += count
        return state + count

    def advance_exactly(self, state, count):
        assert state + count <= self.steps
        return self.advance(state, count)

    def reserve(self, state):
        self.stores.append((self.schedule.snapshots, {}))
        return self.stores[-1]

    def save(self, store, index, state):
        assert index >= 0 and (store[0] is None or index < store[0])
        store[1][int(index)] = state
        return store

    def reserve_segment(self, state):
        self.stores.append((self.schedule.segment, {}))
        return self.stores[-1]

    def advance_saving(self, store, state, count):
        for index in range(count):
            store, state = self.save(store, index, state), self.advance(state, 1)
        return store

    def load(self, store, index, position):
        assert store[1][int(index)] == position
        return int(position)

    load_segment = load

    def in_segment(self):
        return self

    def reverse_step(self, adjoint, state):
        assert state == adjoint - 1
        self.runs += 1
        return state

    def first(self, layout):
        return 0

    def last(self, layout, steps):
        return steps

    def retreat(self, adjoint, state):
        return adjoint, state - 1

    def compare(self, adjoint, found, anchor):
        assert found == anchor
        return self.reverse_step(adjoint, anchor)


def backward_runs(schedule, steps):
    executor = Simulator(schedule, steps)
    end, store, layout = schedule.forward(executor, 0, steps)
    assert end == executor.runs == steps
    assert schedule.backward(executor, steps, store, layout, steps)[0] == 0
    assert (
        schedule.stored is None or sum(len(snapshots) for _, snapshots in executor.stores) <= schedule.stored
    )
    return executor.runs - steps


@functools.cache
def fewest_steps(steps, snapshots):
    """Try every split, with none of the closed forms."""
    if snapshots == 1 or steps == 1:
        return steps * (steps - 1) // 2
    return min(
        m + fewest_steps(m, snapshots) + fewest_steps(steps - m, snapshots - 1) for m in range(1, steps)
    )


@pytest.mark.parametrize("snapshots", [1, 2, 3, 5, 8, 70])
def test_binomial_is_optimal(snapshots):
    for steps in range(60):
        schedule = Binomial(snapshots)
        assert (
            backward_runs(schedule, steps) == fewest_steps(steps + 1, snapshots) == schedule.body_runs(steps)
        )


@pytest.mark.parametrize(
    ("steps", "snapshots", "plain", "runs"),
    [
        (10, 3, 15, 18),
        (100, 5, 316, 320),
        (100, 10, 222, 225),
        (1000, 10, 3636, 3640),
        (10000, 100, 24747, 24750),
    ],
)
def test_binomial_figures(steps, snapshots, plain, runs):
    assert plain_steps(steps, snapshots) == plain
    assert backward_runs(Binomial(snapshots), steps) == runs


@pytest.mark.parametrize(
    ("steps", "snapshots", "equinox"), [(300, 7, 1172), (700, 40, 1360), (1000, 10, 5469), (1000, 50, 1950)]
)
def test_online_takes_no_more_runs_than_equinox(steps, snapshots, equinox):
    assert backward_runs(Online(snapshots), steps) <= equinox


@pytest.mark.parametrize("snapshots", [1, 2, 3, 4, 7, 16])
def test_online_is_near_optimal(snapshots):
    for steps in [*range(40), *range(40, 300, 43)]:
        assert backward_runs(Online(snapshots), steps) <= 1.15 * plain_steps(steps + 1, snapshots)


@pytest.mark.parametrize("steps", [1, 2, 11, 12, 13])
def test_even_schedules(steps):
    equal = TwoLevel(-(-steps // 4), 4), TwoLevel(1, steps), Counted(-(-steps // 4), 4), Counted(1, steps)
    for schedule in (KeepAll(steps), KeepAll(None), *equal):
        assert backward_runs(schedule, steps) == schedule.body_runs(steps)


@pytest.mark.parametrize(("slots", "period"), [(1, 2), (1, 7), (2, 6), (3, 10), (4, 9)])
def test_a_periodic_schedule_reverses_each_segment_optimally(slots, period):
    for steps in range(1, 45):
        schedule, (whole, rest) = Periodic(-(-steps // period), slots, period=period), divmod(steps, period)
        fewest = steps + whole * fewest_steps(period, slots) + (rest and fewest_steps(rest, slots))
        assert backward_runs(schedule, steps) == schedule.body_runs(steps) == fewest


@pytest.mark.parametrize("slots", [1, 2, 3, 5])
@pytest.mark.parametrize("transfer_steps", [7, 12.5, 40, 150])
def test_the_period_is_the_cheapest_for_a_long_loop(slots, transfer_steps):
    def cost(period):
        return (transfer_steps + plain_steps(period, slots)) / period

    assert cost(best_period(slots, transfer_steps)) == pytest.approx(min(map(cost, range(1, 900))))


def test_a_segment_fits_whole_where_transfers_are_cheap():
    assert best_period(16, 3) == 16


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize("anchors", [0, 1, 2, 7])
def test_a_reversible_loop_spreads_its_anchors(anchors, online):
    for steps in range(1, 70):
        schedule = Reversible.with_anchors(anchors, online)
        assert backward_runs(schedule, steps) == schedule.body_runs(steps) == steps
        _, (_, snapshots), _ = schedule.forward(Simulator(schedule, steps), 0, steps)
        assert max(np.diff(sorted({0, *snapshots.values(), steps}))) <= (1 + online) * -(
            -steps // (anchors + 1)
        )


class PoolSimulator(Simulator):
    """Its one store is a row of cells. A checkpoint takes `saved` of them, and a step of a segment `held`."""

    def __init__(self, schedule, steps, saved, held):
        super().__init__(schedule, steps)
        self.saved, self.held = saved, held

    def reserve(self, state):
        return np.full(self.schedule.room(self.saved, self.held), -1)

    def _cells(self, pool, index, size):
        assert 0 <= index * size <= len(pool) - size
        return pool[index * size : (index + 1) * size]

    def save(self, pool, index, state):
        self._cells(pool, index, self.saved)[:] = state
        return pool

    def load(self, pool, index, position):
        assert set(self._cells(pool, index, self.saved)) == {position}
        return int(position)

    def advance_saving(self, pool, state, count):
        for index in range(count + 1):
            self._cells(pool[::-1], index, self.held)[:] = state + index
        self.advance(state, count)
        return pool

    def load_segment(self, pool, index, position):
        assert set(self._cells(pool[::-1], index, self.held)) == {position}
        return int(position)


@pytest.mark.parametrize(("saved", "held"), [(1, 1), (2, 1), (1, 3), (7, 2)])
def test_tapered_segments_overwrite_only_the_checkpoints_that_are_done_with(saved, held):
    for steps in [*range(1, 50), 2048]:
        schedule = Tapered.of(steps, saved, held, False)
        executor = PoolSimulator(schedule, steps, saved, held)
        end, pool, layout = schedule.forward(executor, 0, steps)
        assert end == steps and schedule.backward(executor, steps, pool, layout, steps)[0] == 0
        assert executor.runs - steps == schedule.body_runs(steps) and schedule.is_even(steps) == (
            steps % 2 == 0
        )
    assert len(pool) < 1.05 * (2 * steps * saved * held) ** 0.5

"""Schedules, replayed on a machine of plain integers that checks every move."""

import functools

import numpy as np
import pytest

from loopgrad._planning.binomial import Binomial, plain_steps
from loopgrad._planning.online import Online
from loopgrad._planning.segments import KeepAll, TwoLevel


class Simulator:
    """A point is its position, and the adjoint is the number of steps still to differentiate."""

    where, minimum, range, take = map(staticmethod, (np.where, np.minimum, np.arange, np.take))
    wide, narrow, position, argmin = map(staticmethod, (np.int64, np.int32, int, np.argmin))

    def __init__(self, steps):
        self.steps, self.runs, self.stores = steps, 0, []

    def loop(self, condition, body, state):
        while condition(*state):
            state = body(*state)
        return state

    def count_down(self, count, body, *state, most=None):
        assert most is None or count <= most
        for i in reversed(range(count)):
            state = body(i, *state)
        return state

    def sums_to_end(self, vector):
        return np.cumsum(vector[::-1])[::-1]

    def unfinished(self, point):
        return point < self.steps

    def advance(self, point, count):
        assert count >= 0
        count = min(int(count), self.steps - point)
        self.runs += count
        return point + count

    def store(self, size, point):
        self.stores.append((size, {}))
        return self.stores[-1]

    def save(self, store, place, point):
        assert place >= 0 and (store[0] is None or place < store[0])
        store[1][int(place)] = point
        return store

    def segment_store(self, size, point, with_products):
        return self.store(size, point)

    def advance_saving(self, store, point, count):
        for place in range(count):
            store, point = self.save(store, place, point), self.advance(point, 1)
        return store

    def load(self, store, place, position):
        assert store[1][int(place)] == position
        return int(position)

    def pull(self, adjoint, point):
        assert point == adjoint - 1
        self.runs += 1
        return point


def backward_runs(schedule, steps):
    machine = Simulator(steps)
    end, store, notes = schedule.forward(machine, 0, steps)
    assert end == machine.runs == steps
    assert schedule.backward(machine, steps, store, notes, steps)[0] == 0
    assert schedule.stored is None or sum(len(places) for _, places in machine.stores) <= schedule.stored
    return machine.runs - steps


@functools.cache
def fewest_steps(steps, places):
    """Try every split, with none of the closed forms."""
    if places == 1 or steps == 1:
        return steps * (steps - 1) // 2
    return min(m + fewest_steps(m, places) + fewest_steps(steps - m, places - 1) for m in range(1, steps))


@pytest.mark.parametrize("places", [1, 2, 3, 5, 8, 70])
def test_binomial_is_optimal(places):
    for steps in range(60):
        schedule = Binomial(places)
        assert backward_runs(schedule, steps) == fewest_steps(steps + 1, places) == schedule.body_runs(steps)


@pytest.mark.parametrize(
    ("steps", "places", "plain", "runs"),
    [
        (10, 3, 15, 18),
        (100, 5, 316, 320),
        (100, 10, 222, 225),
        (1000, 10, 3636, 3640),
        (10000, 100, 24747, 24750),
    ],
)
def test_binomial_figures(steps, places, plain, runs):
    assert plain_steps(steps, places) == plain
    assert backward_runs(Binomial(places), steps) == runs


@pytest.mark.parametrize(
    ("steps", "places", "equinox"), [(300, 7, 1172), (700, 40, 1360), (1000, 10, 5469), (1000, 50, 1950)]
)
def test_online_takes_no_more_runs_than_equinox(steps, places, equinox):
    assert backward_runs(Online(places), steps) <= equinox


@pytest.mark.parametrize("places", [1, 2, 3, 4, 7, 16])
def test_online_is_near_optimal(places):
    for steps in [*range(40), *range(40, 300, 43)]:
        assert backward_runs(Online(places), steps) <= 1.15 * plain_steps(steps + 1, places)


@pytest.mark.parametrize("steps", [1, 2, 11, 12, 13])
def test_even_schedules(steps):
    for schedule in (KeepAll(steps), KeepAll(None), TwoLevel(-(-steps // 4), 4), TwoLevel(1, steps)):
        assert backward_runs(schedule, steps) == schedule.body_runs(steps)

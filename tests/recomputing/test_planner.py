"""The planner's schedules on a simulator, and against the best ones that a search of all of them finds."""

import heapq
import itertools
import random
from dataclasses import replace

import pytest

from loopgrad._planner import recomputation
from loopgrad._schedules.recomputing import ordering
from loopgrad._schedules.recomputing.run import Op, Repeat, Role, Run


def network(sizes, seconds, skips=(), draws=(), cheap=()):
    """Make a chain in which op i takes the value i - 1, and its gradient. `skips` has pairs of ops."""
    count = len(sizes)
    taken = [(*range(i)[-1:], *(a for a, b in skips if b == i)) for i in range(count)]

    def repeat(i):
        return Repeat.NEVER if i in draws else Repeat.CHEAP if i in cheap else Repeat.COSTLY

    ops = [Op(i, taken[i], (i,), seconds[i], repeat(i)) for i in range(count)]
    for i in range(count):
        step = count - 1 - i
        ops.append(Op(count + i, (count + i - 1, *taken[step]), (count + i,), 1, Repeat.COSTLY, True))
    return Run(ops, list(range(2 * count)), [*sizes, *(sizes[-2::-1]), 0], {2 * count - 1})


def random_network(seed, count):
    rng = random.Random(seed)
    skips = [sorted(rng.sample(range(count), 2)) for _ in range(rng.randrange(3))]
    sizes, seconds = ([rng.choice(each) for _ in range(count)] for each in ([1, 2, 2, 4], [1, 1, 3]))
    cheap = [i for i in range(count) if seconds[i] == 1 and rng.random() < 0.5]
    return network(sizes, seconds, [(a, b) for a, b in skips if b > a + 1], [rng.randrange(2 * count)], cheap)


def simulated(run, plain):
    """Run a schedule, check that it computes what `plain` does, and give its peak and its extra time."""
    meaning, held, peak, extra, ran = {}, set(), 0, 0, []
    for i, op in enumerate(run.ops):
        original = plain.ops[op.number]
        assert held.issuperset(op.inputs) and tuple(map(meaning.get, op.inputs)) == original.inputs
        assert op.role is Role.ORIGINAL or original.repeat is not Repeat.NEVER
        meaning |= dict(zip(op.outputs, original.outputs))
        held.update(op.outputs)
        peak = max(peak, sum(plain.sizes[meaning[value]] for value in held))
        held &= {*run.results, *(value for later in run.ops[i + 1 :] for value in later.inputs)}
        extra += original.seconds * (op.role is Role.COPY)
        ran += [op.number] * (op.role is Role.ORIGINAL)
    assert ran == list(range(len(plain.ops)))
    return peak, extra


def least_extra_seconds(run, limit):
    """Search all the ways to drop forward values and make them again. Give None if none fits."""
    forward = [op for op in run.ops if not op.is_backward]
    queue, seen, tie = [(0, 0, 0, frozenset())], set(), itertools.count(1)
    while queue:
        seconds, _, done, held = heapq.heappop(queue)
        if done == len(run.ops):
            return seconds
        if (done, held) in seen:
            continue
        seen.add((done, held))
        moves = [(0, done, held - {value}) for value in held]
        again = (op for op in forward[:done] if op.repeat is not Repeat.NEVER)
        for op, cost, after in (run.ops[done], 0, done + 1), *((op, op.seconds, done) for op in again):
            more = held.union(op.outputs)
            if held.issuperset(op.inputs) and sum(run.sizes[value] for value in more) <= limit:
                moves.append((cost, after, more))
        for cost, *state in moves:
            heapq.heappush(queue, (seconds + cost, next(tie), *state))
    return None


@pytest.mark.parametrize("seed", range(12))
def test_each_schedule_computes_the_same_within_its_limit(seed):
    plain, peaks = random_network(seed, 40), []
    for limit in range(plain.peak, 0, -6):
        found = recomputation.within(plain, limit)
        assert simulated(found, plain) == (found.peak, found.extra_seconds)
        peaks.append(found.peak)
    assert peaks == sorted(peaks, reverse=True) and peaks[0] == plain.peak > 2 * peaks[-1]
    assert recomputation.within(plain, peaks[-1]).peak == peaks[-1]
    found = recomputation.unlimited(plain)
    assert simulated(found, plain)[1] <= plain.forward_seconds and found.peak < 0.6 * plain.peak


@pytest.mark.slow
def test_schedules_come_near_the_exact_optimum():
    slowdowns, excesses = [], []
    for seed in range(10):
        plain = random_network(seed, 8)
        total = sum(op.seconds for op in plain.ops)
        best = {limit: least_extra_seconds(plain, limit) for limit in range(plain.peak + 1)}
        for limit, seconds in best.items():
            if (found := recomputation.within(plain, limit)).peak <= limit:
                assert seconds is not None and found.extra_seconds >= seconds
                slowdowns.append((total + found.extra_seconds) / (total + seconds))
        least = min(limit for limit, seconds in best.items() if seconds is not None)
        excesses.append(recomputation.within(plain, 0).peak / least)
    assert sum(slowdowns) / len(slowdowns) < 1.05 and max(slowdowns) < 1.35
    assert sum(excesses) / len(excesses) < 1.25


@pytest.mark.parametrize("count", [100, 2500])
def test_a_chain_holds_a_root_of_its_length_and_a_logarithm_at_least(count):
    plain = network([1] * count, [1] * count)
    assert recomputation.unlimited(plain).peak <= 1.6 * count**0.5 + 3
    if count == 100:
        assert recomputation.within(plain, 0).peak <= 12


def test_a_long_skip_only_widens_the_cuts():
    plain, skipping = (network([1] * 100, [1] * 100, skips) for skips in ([], [(3, 97), (10, 90)]))
    assert recomputation.unlimited(skipping).peak <= recomputation.unlimited(plain).peak + 4


def test_what_is_cheap_is_dropped_first():
    plain = network([1] * 60, [9, 1, 1] * 20, cheap=[i for i in range(60) if i % 3])
    found = recomputation.within(plain, 30)
    assert {op.seconds for op in found.ops if op.role is Role.COPY} == {1}


def test_a_gradient_made_breadth_first_is_put_in_order_and_summed_as_it_comes():
    """Each step has a loss of its own and an addend for one shared tensor."""
    steps = range(30)
    ops = [Op(i, tuple(range(i))[-1:], (i,), 1, Repeat.COSTLY) for i in steps]
    ops += [Op(30 + i, (), (30 + i,), 1, Repeat.CHEAP, True) for i in steps]
    ops += [
        Op(60 + i, (59 - i, 29 - i, *[59 + i] * (i > 0)), (60 + i,), 1, Repeat.CHEAP, True) for i in steps
    ]
    ops += [Op(90 + i, (60 + i,), (90 + i,), 1, Repeat.CHEAP, True) for i in steps]
    ops.append(Op(120, tuple(range(90, 120)), (120,), 1, Repeat.CHEAP, True))
    plain = Run(ops, list(range(121)), [1] * 121, {120})
    found = ordering.ordered(plain, {120})
    assert plain.peak > 60 and found.peak <= 35
    assert sum(op.role is Role.PARTIAL_SUM for op in found.ops) == 29


def test_little_waits_while_a_last_forward_op_takes_much():
    plain = network([1] * 100, [1] * 100)
    plain = replace(plain, ops=[op._replace(scratch=50 * (op.number == 99)) for op in plain.ops])
    assert recomputation.unlimited(plain).peak <= 50 + 7

"""Puts the ops of a gradient in the reverse order of the forward pass, and adds up addends as they come.

TensorFlow makes them breadth first. It begins with the gradient of every step's loss, and ends with one sum
of all the addends of a shared tensor.
"""

import collections
import itertools
from collections.abc import Collection
from dataclasses import replace

from loopgrad._schedules.recomputing.run import Op, Repeat, Role, Run

# How many ops in a row are tried, to see whether they free memory together.
_LOOKAHEAD = 6
# A sum of so many addends, or a value with so many users, belongs to all the steps and not to one.
_MANY = 8


def ordered(run: Run, sums: Collection[int]) -> Run:
    """Order each gradient. The ops with the numbers `sums` become running sums."""
    ops, buffers, sizes = list[Op](), list(run.buffers), list(run.sizes)
    for is_backward, group in itertools.groupby(run.ops, lambda op: op.is_backward):
        own = list(group)
        ops += _Gradient(run, own, sums, buffers, sizes).ordered() if is_backward else own
    return replace(run, ops=ops, buffers=buffers, sizes=sizes)


class _Gradient:
    """Runs an op when the walk back through the forward pass needs it, or earlier if that frees memory."""

    def __init__(
        self, run: Run, ops: list[Op], sums: Collection[int], buffers: list[int], sizes: list[int]
    ) -> None:
        self.run, self.ops, self.buffers, self.sizes = run, ops, buffers, sizes
        self.sums = {i for i, op in enumerate(ops) if op.number in sums}
        self.makers = {value: i for i, op in enumerate(ops) for value in op.outputs}
        numbers = {op.number: i for i, op in enumerate(ops)}
        # For each op, those that it waits for. For each value, the ops that have yet to use it.
        earlier = ([*map(self.makers.get, op.inputs), *map(numbers.get, op.after)] for op in ops)
        self.needs = [sorted({i for i in each if i is not None}) for each in earlier]
        self.users = collections.defaultdict[int, set[int]](set)
        for i, op in enumerate(ops):
            for value in op.inputs:
                self.users[value].add(i)
        # The forward values that have to be there by now anyway.
        self.present = {x for x, users in self.users.items() if len(users) >= _MANY or not self._bytes(x)}
        self.done, self.order = set[int](), list[Op]()
        # For each running sum, its value so far and the addends that it lacks.
        self.totals: dict[int, int] = {}
        self.addends = {i: collections.Counter(ops[i].inputs) for i in self.sums}

    def ordered(self) -> list[Op]:
        # An op belongs no earlier in the forward pass than the values that it or its users take from there.
        births = self.run.births
        own = [max((births[x] for x in op.inputs if x not in self.makers), default=-1) for op in self.ops]
        times = list(own)
        for i in reversed(range(len(own))):
            for other in self.needs[i]:
                times[other] = max(times[other], times[i])
        used = {other for needs in self.needs for other in needs}
        for i in sorted(range(len(own)), key=lambda i: -times[i]):
            if i not in used or (own[i] == times[i] and self._takes_much(i)):
                self._demand(i)
            elif own[i] == times[i]:
                self.present.update(self.ops[i].inputs)
                self._free([i])
        return self.order

    def _bytes(self, value: int) -> int:
        return self.sizes[self.buffers[value]]

    def _takes_much(self, i: int) -> bool:
        """Tell whether an op takes a forward value that is not far smaller than its results."""
        op = self.ops[i]
        taken = (self._bytes(value) for value in op.inputs if value not in self.makers)
        return _MANY * max(taken, default=-1) >= sum(map(self._bytes, op.outputs))

    def _demand(self, root: int) -> None:
        """Run an op behind all that it needs."""
        stack = [(root, False)]
        while stack:
            i, is_ready = stack.pop()
            if is_ready:
                self._free(self._run(i))
            elif i not in self.done:
                stack += [(i, True), *((other, False) for other in self.needs[i])]

    def _free(self, pending: list[int]) -> None:
        """Run those of these ops that free memory, and so on."""
        while pending:
            for i in self._freeing(pending.pop()):
                pending += self._run(i)

    def _run(self, i: int) -> list[int]:
        """Give the ops that may free memory once this one has run."""
        if i in self.done:
            return []
        self.done.add(i)
        op, found = self.ops[i], list[int]()
        if i in self.sums:
            for value in list(self.addends[i]):
                self._add(i, value)
        else:
            self.order.append(op)
        self.present.update(op.inputs)
        for value in op.inputs:
            self.users[value].discard(i)
            found += self.users[value] if len(self.users[value]) == 1 else ()
        for value in op.outputs:
            for user in sorted(self.users[value] & self.sums):
                if len(self.addends[user]) > 1:
                    self._add(user, value)
                found.append(user)
            found += sorted(self.users[value], reverse=True)
        return found

    def _add(self, i: int, value: int) -> None:
        op, addends = self.ops[i], self.addends[i]
        self.users[value].discard(i)
        for left in reversed(range(addends.pop(value))):
            if i not in self.totals:
                self.totals[i] = value
                continue
            total = len(self.sizes) if addends or left else op.outputs[0]
            if total == len(self.sizes):
                self.buffers.append(total)
                self.sizes.append(self._bytes(value))
            partial = {"repeat": Repeat.NEVER, "role": Role.PARTIAL_SUM, "seconds": 0}
            self.order.append(op._replace(inputs=(self.totals[i], value), outputs=(total,), **partial))  # type: ignore[arg-type]
            self.totals[i] = total

    def _freeing(self, i: int) -> list[int]:
        """Find the ops from this one on that can run now, if together they free what they take."""
        chain, freed, largest = list[int](), 0, 0
        while len(chain) < _LOOKAHEAD and i not in self.done:
            op = self.ops[i]
            if i in self.sums and len(self.addends[i]) > 1:
                is_due = i in self.totals or (
                    len(op.inputs) >= _MANY and largest >= self._bytes(op.outputs[0])
                )
                return chain if is_due else []
            if not all(other in self.done or other in chain for other in self.needs[i]):
                break
            if i in self.sums:
                return [*chain, i]
            if not all(value in self.makers or value in self.present for value in op.inputs):
                break
            held = {x for x in op.inputs if self.makers.get(x) in self.done}
            freed += sum(self._bytes(x) for x in held if len(self.users[x]) == 1)
            largest = max([largest, *(self._bytes(x) for x in held if len(self.users[x]) < _MANY)])
            chain.append(i)
            if sum(map(self._bytes, op.outputs)) <= max(freed, largest // 4):
                return chain
            users = set().union(*(self.users[value] for value in op.outputs))
            if len(users) != 1:
                break
            i = users.pop()
        return []

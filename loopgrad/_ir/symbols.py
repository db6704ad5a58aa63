"""Stands a prime number in for each unknown length, so that what handles known shapes handles unknown ones.

A product of lengths is then a product of primes. Multiplying, dividing and comparing such numbers is exact,
and factorising one tells how to compute it at run time.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

# The primes start here, so that a tensor with several unknown lengths counts as large.
_LEAST_PRIME, _MOST_GUESSED = 2**10, 2**24


class Symbols:
    """The primes in use. None of them divides a number that the program has by itself."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self._taken, self.primes, self._next = set(numbers) - {0}, list[int](), _LEAST_PRIME
        # For a prime that stands for the size of a slice: the bytes of a unit, those of a slice, and the
        # least size.
        self.slices: dict[int, tuple[int, int, int]] = {}

    def new(self, near: int = 0) -> int:
        """Take a prime for another length, which is guessed to be `near` some number."""
        first = max(min(near, _MOST_GUESSED), self._next)
        primes = (n for n in itertools.count(first) if all(n % d for d in range(2, math.isqrt(n) + 1)))
        self.primes.append(
            next(p for p in primes if p not in self.primes and all(n % p for n in self._taken))
        )
        self._next = self.primes[-1] if first == self._next else self._next
        return self.primes[-1]

    def avoid(self, numbers: Iterable[int]) -> None:
        """Keep later primes from dividing these numbers."""
        self._taken.update(filter(None, numbers))

    def factors(self, number: int) -> tuple[int, list[int]]:
        """Part a number into a coefficient and the primes of its lengths."""
        number, found = int(number), list[int]()
        for prime in self.primes if abs(number) >= _LEAST_PRIME else ():
            while number % prime == 0:
                number, found = number // prime, [*found, prime]
        return number, found

    def within(self, numbers: Any) -> set[int]:
        """Find the primes in a number, or in an array of them."""
        numbers = np.ravel(numbers)
        integers = numbers if numbers.dtype.kind == "i" else ()
        return {prime for number in integers for prime in self.factors(number)[1]}

    def value(self, number: int, lengths: dict[int, Any]) -> Any:
        """Compute what a number stands for, given the `lengths` by their primes."""
        coefficient, primes = self.factors(number)
        return math.prod((lengths[prime] for prime in primes), start=coefficient)

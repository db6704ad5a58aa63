"""The sizes at which loopgrad changes its way of working. Tests lower them, so small cases take each path."""

import contextlib
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True)
class Thresholds:
    """No field changes a result by more than rounding."""

    # An eager call that a graph finishes sooner than this is dominated by tracing the body.
    seconds_worth_compiling: float = 0.02
    # Below this many entries, adding a whole gradient is cheaper than scattering into it.
    patched_entries: int = 4096
    # How large a tensor stays in the cores' caches, which decides tiles, panels and blocks of columns.
    # None stands for half a megabyte a core.
    cached_bytes: int | None = None
    # The smallest sum that is split into lanes.
    lane_entries: int = 2**14
    # A narrower panel of a product spends its time packing the other factor.
    narrowest_panel: int = 32
    # Columns are staged if they make this many blocks, each this wide.
    fewest_column_blocks: int = 8
    narrowest_column_block: int = 8
    # Up to this many multiplications, a call to the matrix library costs more than the product.
    small_product: int = 2**12
    # Sums longer than this are added up in blocks, and the blocks in double precision. Sums over a megabyte
    # wait longer, since that takes twice their memory again. 1,024 float32 terms are off by 1e-5 at worst.
    sum_block: int = 128
    large_sum_block: int = 1024
    # From this size on, a carry that moves to another's place is worth taking steps in pairs.
    paired_carry_bytes: int = 2**15
    # From this size on, sparing a copy of the checkpoints is worth a second compiled function.
    in_place_carry_bytes: int = 2**17
    # A longer list of checkpoints grows as it is filled.
    longest_reserved_list: int = 2**20
    # A segment keeps its matrix products if they take this share of a step's time, and of them those that
    # take this many times as long to make again as to write.
    kept_products_share: float = 1 / 3
    kept_product_ratio: float = 2


_current = Thresholds()


def current() -> Thresholds:
    return _current


@contextlib.contextmanager
def replaced(thresholds: Thresholds) -> Iterator[None]:
    """For tests. It holds in all threads."""
    global _current
    before, _current = _current, thresholds
    try:
        yield
    finally:
        _current = before

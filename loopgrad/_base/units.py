"""Sizes as people type and read them."""

import math
import numbers
import re

from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError

_NUMBER = r"\d{1,3}(?:,\d{3})+(?:\.\d*)?|\d+(?:_\d+)*(?:\.\d*)?(?:e[+-]?\d+)?|\.\d+"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(ib|i|b)?|b|bytes?)?")
_EXAMPLES = 'a positive number of bytes, or text such as "256MB", "1.5 GiB" or "2g"'


def parse(size: object) -> int | None:
    """Read a `memory_limit` as bytes. MB is 10^6, and MiB and a bare letter are binary."""
    if size is None:
        return None
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise LoopgradTypeError(f"memory_limit must be {_EXAMPLES}, but is {size!r}.")
    count = math.nan
    if not isinstance(size, str):
        count = float(size)
    elif match := _SIZE.fullmatch(size.strip().lower()):
        number, prefix, suffix = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        count = float(number.replace(",", "")) * (1000 if suffix == "b" else 1024) ** power
    if not 1 <= count < math.inf:
        raise LoopgradValueError(f"memory_limit must be {_EXAMPLES}, but is {size!r}.")
    return int(count)


def format_bytes(count: float | None) -> str:
    """Three significant digits in decimal units, such as "1.25 GB". `None` is "unknown"."""
    if count is None:
        return "unknown"
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if abs(count) < 999.5 or unit == "PB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"

"""Decodes the attributes of slices and gathers."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Cut:
    """What a strided slice takes along one axis: one entry (`single`), or a range."""

    axis: int
    position: int  # In the op's begin, end and strides.
    result_axis: int
    single: bool
    from_start: bool
    to_end: bool


def cuts(attrs: Mapping[str, Any], rank: int, length: int) -> list[Cut]:
    """Decode the masks of a strided slice with `length` entries in its index."""

    def flag(mask: str, position: int) -> bool:
        return bool(attrs[f"{mask}_mask"].i >> position & 1)

    named = sum(not flag("ellipsis", i) and not flag("new_axis", i) for i in range(length))
    found, axis, result_axis = [], 0, 0
    for i in range(length):
        if flag("ellipsis", i):
            axis, result_axis = axis + rank - named, result_axis + rank - named
        elif flag("new_axis", i):
            result_axis += 1
        else:
            found.append(Cut(axis, i, result_axis, flag("shrink_axis", i), flag("begin", i), flag("end", i)))
            axis, result_axis = axis + 1, result_axis + (not found[-1].single)
    return found


def takes_one_row(attrs: Mapping[str, Any]) -> bool:
    """Whether a strided slice with one entry in its index is `x[i]`."""
    return {name: attr.i for name, attr in attrs.items() if name.endswith("_mask") and attr.i} == {
        "shrink_axis_mask": 1
    }


def ignores_bad_indices(attrs: Mapping[str, Any]) -> bool:
    return "bad_indices_policy" in attrs and attrs["bad_indices_policy"].s == b"IGNORE"

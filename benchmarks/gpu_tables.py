"""Which gradients `gpu_plan` compiles for a GPU, and the tables of what the compiler reports."""

from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.tables import HEADLINE, markdown, megabytes, times

_DENSE = "dense_energy", "dense_attention", "dense_head"
NAMES = *HEADLINE, *_DENSE, "resnet", "python_decoder", "python_wave"
# In MB.
_LIMITS = {"xent": 26, "lstm": 8, "wave": 20, "dense_attention": 40, "dense_head": 130, "resnet": 450}
_SLICES = 8, 32, 128, 256


class Variant(NamedTuple):
    name: str
    is_ours: bool = True
    # The memory_limit in MB, and the MiB that a slice of a huge tensor may hold in place of the default.
    limit: int | None = None
    slice: int | None = None

    def __str__(self) -> str:
        changes = (
            f"{field} {size}" for field, size in (("limit", self.limit), ("slice", self.slice)) if size
        )
        return ", ".join([self.name, "loopgrad" if self.is_ours else "plain", *changes])


def variants(name: str) -> list[Variant]:
    limited = [Variant(name, limit=_LIMITS[name])] if name in _LIMITS else []
    sliced = [Variant(name, slice=size) for size in _SLICES if name in _DENSE]
    return [Variant(name, is_ours=False), Variant(name), *limited, *sliced]


def tables(saved: Mapping[str, Mapping[str, int]]) -> dict[str, str]:
    def allocations(name: str) -> list[str]:
        plain, ours = saved[str(Variant(name, is_ours=False))], saved[str(Variant(name))]
        sizes = map(megabytes, (plain["bytes"], ours["bytes"], ours["predicted"]))
        loops = f"{plain['uncounted_loops']}, {ours['uncounted_loops']}"
        return [name, *sizes, times(plain["bytes"] / ours["bytes"]), loops]

    def slices(name: str) -> list[str]:
        found = (saved[str(Variant(name, slice=size))] for size in _SLICES)
        return [name, *(f"{megabytes(each['bytes'])} / {each['launches']:,}" for each in found)]

    def limits(name: str) -> list[str]:
        found = saved[str(Variant(name, limit=_LIMITS[name]))]
        return [name, str(_LIMITS[name]), megabytes(found["bytes"]), str(found["uncounted_loops"])]

    sizes = (
        "Plain, MB",
        "loopgrad, MB",
        "`explain`, MB",
        "Less memory",
        "Loops with no count: plain, loopgrad",
    )
    limited = "Workload", "`memory_limit`, MB", "Allocated, MB", "Loops with no count"
    sliced = "MB / kernel launches", *(f"Slices of {size} MiB" for size in _SLICES)
    return {
        "gpu_allocations": markdown(["Workload", *sizes], list(map(allocations, NAMES))),
        "gpu_limits": markdown(limited, list(map(limits, _LIMITS))),
        "gpu_slices": markdown(sliced, list(map(slices, _DENSE))),
    }

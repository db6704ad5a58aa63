"""Draws the measured memory of ResNet50's gradient against its time, as `memory_limit` falls.

python -m benchmarks.deep_limits [IMAGE]
"""

import re
import sys
from functools import partial

import loopgrad
from benchmarks import contests, deep

# In MB. The last cannot be met.
LIMITS = 700, 450, 330, 150


def converted(limit: int | None, **sizes: int) -> contests.Prepared:
    """Take the least limit that can be met in place of a lower one."""
    prepared = deep.in_tensorflow("resnet", partial(loopgrad.convert, memory_limit=limit), **sizes)
    try:
        prepared.call()
    except loopgrad.LoopgradError as error:
        return converted(int(re.findall(r"do is (\d+)", str(error))[0]), **sizes)
    return prepared._replace(note=str(limit))


def main(image: str = "docs/images/limits.png") -> None:
    import matplotlib.pyplot as plt

    sizes = deep.CONTESTS["resnet"].full
    plain = contests.in_fresh_process(deep.CONTESTS["resnet"].contenders["As it is"].prepare, sizes, 2)
    points = [("as it is", plain.working_bytes / 1e6, 1.0)]
    for limit in (megabytes * 10**6 for megabytes in LIMITS):
        found = contests.in_fresh_process(partial(converted, limit), sizes, 2)
        points.append(
            (f"{int(found.note) / 1e6:.0f} MB", found.working_bytes / 1e6, found.seconds / plain.seconds)
        )
        print("{}: {:.0f} MB, {:.2f} times the time".format(*points[-1]), flush=True)
    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    axes.plot(*list(zip(*points))[1:], "o-")
    for label, megabytes, ratio in points:
        axes.annotate(label, (megabytes, ratio), xytext=(4, 6), textcoords="offset points")
    axes.set(xlabel="Measured working memory, MB", ylabel="Time, relative to the plain gradient")
    axes.set(
        title="ResNet50 under each memory_limit", xlim=0, ylim=(0, 1.2 * max(each[2] for each in points))
    )
    figure.savefig(image, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])

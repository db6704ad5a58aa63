"""ResNet50's gradient as `memory_limit` falls.

python -m benchmarks.deep_limits [--small]
"""

from functools import partial

import loopgrad
from benchmarks import contests, deep
from benchmarks.contests import Contender, Contest, Prepared
from loopgrad._base.errors import LimitError


def converted(limit: int, **sizes: int) -> Prepared:
    """Take the least limit that can be met in place of a lower one."""
    prepared = deep.in_tensorflow("resnet", partial(loopgrad.convert, memory_limit=limit), **sizes)
    try:
        prepared.call()
    except LimitError as error:
        return converted(error.needed, **sizes)
    return prepared._replace(note=f"{limit / 1e6:.0f}")


_RESNET = deep.CONTESTS["resnet"]
# The last cannot be met.
_LIMITED = {f"{size} MB": Contender(partial(converted, size * 10**6)) for size in (700, 330, 150)}
CONTESTS = {
    "resnet": Contest({"As it is": _RESNET.contenders["As it is"], **_LIMITED}, _RESNET.full, _RESNET.small)
}

if __name__ == "__main__":
    contests.main(CONTESTS, "deep_limits", __doc__)

"""Times the batches of a small transformer that have a new length each, as it is and converted.

python -m benchmarks.lengths
"""

from functools import partial

import loopgrad
from benchmarks import contests, fit
from benchmarks.gradients import seconds
from benchmarks.processes import in_fresh_process
from loopgrad._tools.tables import Table

# Six first lengths, and later ones. The second series holds enough to be split.
SERIES = {"300 to 500 tokens": 1, "900 to 1,500 tokens": 3}
FIRST, LATER = range(300, 501, 40), range(305, 500, 10)


def timed(is_converted: bool, factor: int) -> list[float]:
    model, x, y = fit.stock_attention("keras", blocks=2, width=64, classes=1000, length=500 * factor)
    if is_converted:
        loopgrad.keras.convert(model)
    steps = (
        [partial(model.train_on_batch, x[:, : n * factor], y[:, : n * factor]) for n in each]
        for each in (FIRST, LATER)
    )
    return [sum(map(seconds, each)) for each in steps]


def measure(small: bool) -> Table:
    rows = []
    for name, factor in list(SERIES.items())[: 1 if small else None]:
        plain, ours = (in_fresh_process(timed, is_converted, factor) for is_converted in (False, True))
        rows.append((name, *(f"{time:.1f}" for both in zip(plain, ours) for time in both)))
    columns = "First six batches, s", "Converted, s", "Twenty later ones, s", "Converted, s"
    return Table(("Lengths", *columns), rows, "<>>>>")


if __name__ == "__main__":
    options = contests.parser("lengths", __doc__).parse_args()
    contests.show({"lengths": measure(options.small)}, "lengths", options)

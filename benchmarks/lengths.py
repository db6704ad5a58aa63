"""Times the batches of a small transformer that have a new length each, as it is and converted.

python -m benchmarks.lengths
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import loopgrad
from benchmarks import fit
from benchmarks.pairs import seconds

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


def main() -> None:
    for name, factor in SERIES.items():
        for label, is_converted in ("as it is", False), ("converted", True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                first, later = pool.submit(timed, is_converted, factor).result()
            print(
                f"{name}, {label}: the first six {first:.1f} s, twenty later ones {later:.1f} s", flush=True
            )


if __name__ == "__main__":
    main()

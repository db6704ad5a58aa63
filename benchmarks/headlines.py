"""The two tables of the README. They repeat ratios from the docs, each against the plain program."""

from collections.abc import Callable

from benchmarks import contest_tables
from benchmarks.contenders import BASELINE, DEFAULT, INVERSE
from benchmarks.contest_tables import Saved
from benchmarks.records import ratio
from benchmarks.tables import Results, Row, markdown, times

# By the benchmark, the contest and the contender.
_UNCHANGED = {
    ("dense", "dense_energy", "Converted"): "All the pairs of 5,000 points",
    ("dense", "dense_attention", "Converted"): "Attention on 3,072 tokens, written with `einsum`",
    ("dense", "dense_head", "Converted"): "A last layer of 32,768 classes, and its loss",
    ("deep", "resnet", "Converted"): "ResNet50",
    ("deep", "python_wave", "Converted"): "A wave equation in a Python loop",
    ("fit", "gpt", "Converted"): "A step of `fit` of a small GPT",
    ("fit", "unet", "Converted"): "A step of `fit` of a U-Net",
    ("unchanged", "keras_lstm", "Converted"): "A stock Keras `LSTM` on 1,000 steps",
    ("unchanged", "seismic", "Converted"): "A seismic simulation in a `tf.range` loop",
    ("unchanged", "mapped", "Converted"): "A renderer in `tf.map_fn`",
    ("libraries", "kalman", "Converted"): "TensorFlow Probability's Kalman filter",
    ("libraries", "american_puts", "Converted"): "tf-quant-finance's American puts",
}
_LOOPS = {
    ("energy", DEFAULT): "A pairwise energy in `reduce_loop`",
    ("xent", DEFAULT): "A cross-entropy in `reduce_loop`",
    ("lstm", DEFAULT): "An LSTM in `scan`",
    ("wave", DEFAULT): "A wave equation in `scan`",
    ("wave", INVERSE): "The same, run backwards by its inverse",
}
_LAYERS = {
    ("attention", "causal", "loopgrad"): "Causal `attention` on 4,096 tokens",
    ("attention", "transformer", "loopgrad"): "A converted transformer whose head is `LinearCrossEntropy`",
}


def _rows(programs: dict[tuple[str, str, str], str], saved: Callable[[str], Saved]) -> list[Row]:
    rows: list[Row] = []
    for (module, name, label), program in programs.items():
        found = contest_tables.contenders(saved(module), name)
        rows.append([program, *map(times, contest_tables.gains(next(iter(found.values())), found[label]))])
    return rows


def tables(results: Results, saved: Callable[[str], Saved]) -> dict[str, str]:
    loops = [
        [program, *(times(ratio(*pair, quantity)) for quantity in ("working_bytes", "seconds"))]
        for (workload, contender), program in _LOOPS.items()
        for name, pair in results.having(BASELINE, contender)
        if name == workload
    ]
    figures = "Less memory", "Speed"
    return {
        "converted": markdown(["Unchanged code, under `convert`", *figures], _rows(_UNCHANGED, saved)),
        "rewritten": markdown(["Code written with loopgrad", *figures], loops + _rows(_LAYERS, saved)),
    }

"""What XLA would allocate on an H100 for each workload's gradient, plain and with loopgrad. Nothing runs.

python -m benchmarks.gpu_plan --python PYTHON [--small] [WORKLOAD ...]

Each gradient is planned for a GPU, traced under `jit_compile=True` and exported. PYTHON runs gpu_compiler.py.
"""

import contextlib
import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import tensorflow as tf

import loopgrad
from benchmarks import contests, deep, dense, gpu_tables, records
from benchmarks.frameworks import in_tensorflow
from benchmarks.gpu_tables import Variant
from benchmarks.processes import in_fresh_process
from benchmarks.tables import HEADLINE
from benchmarks.workloads import WORKLOADS
from loopgrad._planner import slices

# XLA takes many minutes over a Python loop of its full length.
_PYTHON_STEPS = {"python_wave": 128, "python_decoder": 12}


def _gradient(variant: Variant, small: bool) -> Any:
    """Give the compiled function, bound to its arguments."""
    name, options = variant.name, {"memory_limit": variant.limit * 10**6} if variant.limit else {}
    if name in HEADLINE:
        problem = WORKLOADS[name].problem("smoke" if small else "full")
        method = in_tensorflow.METHODS["loopgrad" if variant.is_ours else "while"]
        options |= {"chunk_size": "auto"} if variant.limit and WORKLOADS[name].loop == "reduce" else {}
        return in_tensorflow.prepare(name, problem, method, compile_all=True, **options).call
    module = dense if name in dense.CONTESTS else deep
    sizes = module.CONTESTS[name].small if small else module.CONTESTS[name].full
    sizes = {**sizes, "steps": _PYTHON_STEPS[name]} if name in _PYTHON_STEPS and not small else sizes
    decorate = partial(loopgrad.convert, **options) if variant.is_ours else tf.function
    return module.in_tensorflow(name, decorate, xla=True, **sizes).call


def export(variant: Variant, small: bool, path: Path) -> int:
    """Write the StableHLO of a gradient, and give the bytes that `explain` predicts for it."""
    gradient = _gradient(variant, small)
    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch.object(tf.config, "get_visible_devices", lambda kind=None: ["GPU:0"])
        )
        if variant.slice:
            patches.enter_context(mock.patch.object(slices.Option, "room", variant.slice * 2**20))
        # Given tensors, TensorFlow would make constants of some, and compute with them ahead of the run.
        specs = (tf.TensorSpec.from_tensor(x) if tf.is_tensor(x) else x for x in gradient.args)
        text = gradient.func.experimental_get_compiler_ir(*specs)(stage="stablehlo")
        # StableHLO has no such op, with which TensorFlow returns a variable's new value.
        path.write_text(text.replace("mhlo.copy", "stablehlo.convert"))
        if not variant.is_ours:
            return 0
        report = loopgrad.explain(gradient)
    # The figure for a recomputed gradient includes its slices.
    parts = *report.loops, *(report.recomputations or report.splits)
    return sum(part.predicted_bytes or 0 for part in parts)


def measure(python: str, small: bool, variant: Variant) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        predicted = in_fresh_process(export, variant, small, path := Path(folder, "gradient.mlir"))
        command = [python, str(Path(__file__).with_name("gpu_compiler.py")), str(path)]
        compiled = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return json.loads(compiled.stdout) | {"predicted": predicted}


def main() -> None:
    parser = contests.parser("gpu_plan", __doc__)
    parser.add_argument("--python", required=True, help="an interpreter that has JAX's CUDA plugin")
    parser.add_argument("names", nargs="*", help=f"compile only some of: {', '.join(gpu_tables.NAMES)}")
    options = parser.parse_args()
    variants = [each for name in options.names or gpu_tables.NAMES for each in gpu_tables.variants(name)]
    with ThreadPoolExecutor(2) as pool:  # Nothing is timed.
        pending = {pool.submit(measure, options.python, options.small, each): each for each in variants}
        for done in as_completed(pending):
            if done.exception():
                pool.shutdown(wait=False, cancel_futures=True)
            variant, found = pending[done], done.result()
            print(f"{variant}: {found}", flush=True)
            if options.save:
                records.save_figures("gpu_plan", {str(variant): found})


if __name__ == "__main__":
    main()

"""Predicted against measured working memory: with no limit, and under two `memory_limit`s a workload.

python -m benchmarks.budgets [--small]
"""

from typing import Any

import loopgrad
from benchmarks import contests
from benchmarks.frameworks import in_tensorflow
from benchmarks.processes import in_fresh_process
from benchmarks.workloads import WORKLOADS
from loopgrad._tools.tables import Table

LIMITS_MB = {"energy": (2, 20), "xent": (10, 25), "lstm": (5, 10), "wave": (12, 25), "conv": (8, 12)}


def measure(workload: str, size: str, method: str, options: dict[str, Any]) -> tuple[int, int]:
    """Give the predicted and the measured bytes."""
    problem = WORKLOADS[workload].problem(size)
    call = in_tensorflow.prepare(workload, problem, in_tensorflow.METHODS[method], **options).call
    call()
    profile = loopgrad.profile(call)
    measured = max(profile.peak_host_bytes - sum(t.numpy().nbytes for t in profile.result.values()), 0)
    return sum(loop.predicted_bytes or 0 for loop in loopgrad.explain(call).loops), measured


def table(small: bool) -> Table:
    rows, size = [], "smoke" if small else "full"
    for workload, limits in list(LIMITS_MB.items())[: 1 if small else None]:
        found = (in_fresh_process(measure, workload, size, method, {}) for method in ("while", "loopgrad"))
        cells = [f"{measured / predicted:.2f}" for predicted, measured in found]
        for limit in limits:
            options = {"chunk_size": "auto"} if WORKLOADS[workload].loop == "reduce" else {}
            options |= {"memory_limit": f"{limit}MB"}
            cells += [
                str(limit),
                f"{in_fresh_process(measure, workload, size, 'loopgrad', options)[1] / 1e6:.1f}",
            ]
        rows.append((workload, *cells))
    columns = "Plain loop, measured over predicted", "loopgrad, the same", *["Limit, MB", "Measured, MB"] * 2
    return Table(("Workload", *columns), rows, "<>>>>>>")


if __name__ == "__main__":
    options = contests.parser("budgets", __doc__).parse_args()
    contests.show({"budgets": table(options.small)}, "budgets", options)

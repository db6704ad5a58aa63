"""Predicted against measured working memory: `explain`'s figure, and three `memory_limit`s a workload.

python -m benchmarks.budgets [workload ...]
"""

import sys
from typing import Any

import loopgrad
from benchmarks.frameworks import in_tensorflow
from benchmarks.workloads import WORKLOADS

LIMITS_MB = {
    "energy": (0.5, 2, 20),
    "xent": (10, 25, 100),
    "lstm": (5, 10, 30),
    "wave": (12, 25, 60),
    "tiny": (0.02, 0.2, 20),
    "columns": (10, 40, 160),
    "conv": (8, 12, 30),
    "likelihood": (5, 20, 80),
}


def report(workload: str, method: str, **options: Any) -> None:
    problem = WORKLOADS[workload].problem("full")
    call = in_tensorflow.prepare(workload, problem, in_tensorflow.METHODS[method], **options).call
    call()
    profile = loopgrad.profile(call)
    measured = max(profile.peak_host_bytes - sum(t.numpy().nbytes for t in profile.result.values()), 0)
    predicted = sum(loop.predicted_bytes or 0 for loop in loopgrad.explain(call).loops)
    limit = f", limit {options['memory_limit'] / 1e6:g} MB" if options else ""
    print(
        f"{workload}, {method}{limit}: predicted {predicted / 1e6:.1f} MB, measured {measured / 1e6:.1f} MB",
        flush=True,
    )


if __name__ == "__main__":
    workloads = sys.argv[1:] or list(LIMITS_MB)
    for workload in workloads:
        report(workload, "loopgrad")
        chunked = {"chunk_size": "auto"} if workload in ("energy", "xent", "likelihood") else {}
        for limit in LIMITS_MB[workload]:
            report(workload, "loopgrad", memory_limit=int(limit * 1e6), **chunked)
    # Last, because after a very large peak `profile` falls back to a coarser method.
    for workload in workloads:
        report(workload, "while")

"""Runs random programs on all cores: `PYTHONPATH=.:tests python -m fuzz --help`."""

import argparse
import collections
import os
import sys

from fuzz import runner, workers


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _arguments():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(prog="python -m fuzz", description="Check loopgrad on random programs.")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=_positive, default=2000, help="how many seeds")
    parser.add_argument("--processes", type=_positive, default=cores)
    parser.add_argument("--timeout", type=_positive, default=300, help="seconds after which a seed fails")
    parser.add_argument("--verbose", action="store_true", help="also list refused and skipped programs")
    return parser.parse_args()


def main():
    arguments = _arguments()
    # The tensors are tiny, so optimizing machine code gains nothing. The workers inherit this.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    seeds = range(arguments.first, arguments.first + arguments.count)
    by_verdict, seconds = collections.defaultdict(list), 0.0
    for done, result in enumerate(workers.results(seeds, arguments.processes, arguments.timeout), 1):
        seed, verdict = result.seed, result.outcome.verdict
        by_verdict[verdict].append(seed)
        seconds += result.cpu_seconds
        if verdict == "failed" or (arguments.verbose and verdict != "passed"):
            print(f"\n{runner.report(seed, result.outcome)}", flush=True)
            if seed != result.first_seed:
                history = f"FIRST={result.first_seed} COUNT={seed - result.first_seed + 1} PROCESSES=1"
                print(f"or, after the same earlier programs: make fuzz {history}", flush=True)
        if done % 50 == 0 or done == len(seeds):
            counts = ", ".join(
                f"{len(by_verdict[v])} {v}" for v in ("passed", "refused", "skipped", "failed")
            )
            print(f"{done} of {len(seeds)}: {counts}; {seconds / done:.2f} s of CPU each", flush=True)
    labels = {"refused": "Refused as documented", "skipped": "Plain TensorFlow fails too", "failed": "Failed"}
    for verdict, label in labels.items():
        if by_verdict[verdict]:
            print(f"{label}: seeds {', '.join(map(str, sorted(by_verdict[verdict])))}")
    return 1 if by_verdict["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())

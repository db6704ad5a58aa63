"""Run some benchmarks and print each against the baseline. Nothing is saved unless asked."""

import argparse
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.records import Record, save
from benchmarks.runner import Runner, cases, fails_the_run
from benchmarks.tables import FIGURES_HEADER, figures
from benchmarks.workloads import SIZES, WORKLOADS


def _names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"unknown {', '.join(unknown)}; choose from {', '.join(known)}")
        return text.split(",")

    return parse


def _columns(cells: Sequence[str]) -> str:
    return "".join(cell.rjust(len(title) + 3) for cell, title in zip(cells, FIGURES_HEADER))


def _outcome(record: Record, baseline: Record | None) -> str:
    return (
        _columns(figures(record, baseline))
        if record.status == "ok"
        else f"   {record.status}: {record.reason}"
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--workloads", type=_names_from(WORKLOADS), default=[], help=", ".join(WORKLOADS))
    parser.add_argument("--contenders", type=_names_from(CONTENDERS), default=[], help=", ".join(CONTENDERS))
    parser.add_argument("--repeats", type=int, default=3, help="timed calls after the first")
    parser.add_argument("--output", type=Path, help="save the records as JSON for benchmarks.report")
    args = parser.parse_args(argv)
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    chosen = cases(args.size, args.workloads, args.contenders)
    if not chosen:
        parser.error("none of these contenders runs any of these workloads")

    runner = Runner(args.repeats)
    print(f"{'':8}{'Workload':14}{'Contender':16}{_columns(FIGURES_HEADER)}")
    for number, case in enumerate(chosen, 1):
        print(f"{f'{number}/{len(chosen)}':8}{case.workload:14}{case.contender:16}", end="", flush=True)
        print(_outcome(runner.run(case), runner.records.get(case.baseline)), flush=True)
        if args.output:
            save(list(runner.records.values()), args.output)
    return int(any(map(fails_the_run, runner.records.values())))


if __name__ == "__main__":
    sys.exit(main())

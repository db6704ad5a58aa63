"""Write a saved run's tables into docs/benchmarks.md and its appendix, and its plots into docs/images."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.plots import plot
from benchmarks.records import RESULTS, Record, load
from benchmarks.tables import HEADLINE, TABLES, Results
from benchmarks.workloads import WORKLOADS

DOCS = Path(__file__).parent.parent / "docs"

_BLOCK = re.compile(r"(<!-- begin (\w+) -->).*?(<!-- end \2 -->)", re.DOTALL)


def _machine(machine: dict[str, Any], records: list[Record]) -> str:
    hardware = [
        f"{machine['cores']} cores of {machine['cpu']}",
        f"{machine['memory_bytes'] / 1e9:.0f} GB of memory",
    ]
    hardware += sorted({record.gpu for record in records if record.gpu})
    versions = [f"{name} {version}" for name, version in machine["versions"].items()]
    return f"Measured on {', '.join(hardware)}, with {', '.join(versions)}."


def write_report(saved: Path, docs: Path) -> None:
    """Replaces what stands between each pair of marker comments, and leaves the prose alone."""
    machine, records = load(saved)
    results = Results(records)
    blocks = {name: table(results) for name, table in TABLES.items()} | {
        "machine": _machine(machine, records)
    }
    for page in docs.glob("benchmark*.md"):
        text = _BLOCK.sub(lambda match: f"{match[1]}\n\n{blocks[match[2]]}\n\n{match[3]}", page.read_text())
        page.write_text(text)

    plain = [name for name in results.workloads if not WORKLOADS[name].variant_of]
    headline = [name for name in plain if name in HEADLINE]
    others = [name for name in plain if name not in HEADLINE]
    for image, workloads in {"benchmarks-headline.png": headline, "benchmarks-others.png": others}.items():
        if workloads:
            plot(results, workloads, docs / "images" / image)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS / "cpu.json")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder that holds benchmarks.md")
    args = parser.parse_args(argv)
    if not args.results.exists():
        parser.error(f"{args.results} does not exist; run `make bench`, or name another results file")
    write_report(args.results, args.docs)


if __name__ == "__main__":
    main()

"""Write the saved figures into the tables and plots of the README and the docs."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import contest_tables, gpu_tables, headlines, plots
from benchmarks.records import RESULTS, Record, load, load_figures
from benchmarks.tables import HEADLINE, TABLES, Results, markdown
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent

_BLOCK = re.compile(r"(<!-- begin (\w+) -->).*?(<!-- end \2 -->)", re.DOTALL)
# How the contests of each benchmark are shown, and the benchmarks that save whole tables.
_CONTESTS = {
    **dict.fromkeys(
        ("dense", "deep", "unchanged", "no_checkpoints", "attention", "training"), contest_tables.whole
    ),
    **dict.fromkeys(("fit", "everyday"), contest_tables.pairs),
    "libraries": partial(contest_tables.pairs, with_first_bytes=True),
    "deep_limits": contest_tables.limits,
}
_OTHERS = "budgets", "calls", "lengths", "offload", "profile_accuracy", "tracing"


def _machine(machine: dict[str, Any], records: list[Record]) -> str:
    hardware = [
        f"{machine['cores']} cores of {machine['cpu']}",
        f"{machine['memory_bytes'] / 1e9:.0f} GB of memory",
    ]
    hardware += sorted({record.gpu for record in records if record.gpu})
    versions = [f"{name} {version}" for name, version in machine["versions"].items()]
    return f"Measured on {', '.join(hardware)}, with {', '.join(versions)}."


def blocks(suite: Path) -> dict[str, str]:
    """Give the text for each pair of marker comments. The other benchmarks' figures lie beside `suite`."""
    machine, records = load(suite)
    results, saved = Results(records), partial(load_figures, folder=suite.parent)
    found = {name: table(results) for name, table in TABLES.items()} | headlines.tables(results, saved)
    for module, show in _CONTESTS.items():
        table = show(saved(module))
        found[module] = markdown(table.columns, table.rows)
    for module in _OTHERS:
        found |= {name: markdown(columns, rows) for name, (columns, *rows) in saved(module).items()}
    return found | gpu_tables.tables(saved("gpu_plan")) | {"machine": _machine(machine, records)}


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def write_report(suite: Path, root: Path) -> None:
    """Replace what stands between each pair of marker comments, and leave the prose alone."""
    texts = blocks(suite)
    for page in pages(root):
        page.write_text(_BLOCK.sub(lambda x: f"{x[1]}\n\n{texts[x[2]]}\n\n{x[3]}", page.read_text()))
    results = Results(load(suite)[1])
    plain = [name for name in results.workloads if not WORKLOADS[name].variant_of]
    for image, is_headline in ("benchmarks-headline.png", True), ("benchmarks-others.png", False):
        if workloads := [name for name in plain if (name in HEADLINE) == is_headline]:
            plots.plot(results, workloads, root / "docs/images" / image)
    plots.plot_limits(load_figures("deep_limits", suite.parent), root / "docs/images/limits.png")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS / "cpu.json")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds README.md and docs")
    args = parser.parse_args(argv)
    if not args.results.exists():
        parser.error(f"{args.results} does not exist; run `make bench`, or name another results file")
    write_report(args.results, args.root)


if __name__ == "__main__":
    main()

"""The Markdown tables of the suite, from one run's records. Only `workloads` gives the measured figures."""

from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean

from benchmarks.contenders import BASELINE, CONTENDERS, DEFAULT, INVERSE
from benchmarks.records import Record, ratio
from benchmarks.workloads import WORKLOADS

HEADLINE = ("energy", "xent", "lstm", "wave")
# Figures within this factor of each other are a tie.
TIE = 4 / 3

FIGURES_HEADER = (
    "Seconds",
    "Speed-up",
    "Peak MB",
    "Working MB",
    "Memory saving",
    "First call, s",
    "First-call ratio",
    "Error",
)

Row = Sequence[str]


class Results:
    """A run's records. Ratios are taken at "full" size, or at "smoke" if that is all there is."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.size = "full" if any(record.size == "full" for record in records) else "smoke"
        self.workloads = [name for name in WORKLOADS if self.of(name)]

    def of(self, workload: str, size: str | None = None) -> dict[str, Record]:
        """The workload's successful records, by contender."""
        wanted = workload, size or self.size, "ok"
        return {r.contender: r for r in self.records if (r.workload, r.size, r.status) == wanted}

    def having(self, *contenders: str) -> Iterable[tuple[str, list[Record]]]:
        """Each workload on which all these contenders succeeded, with their records."""
        for workload in self.workloads:
            if (records := self.of(workload)).keys() >= set(contenders):
                yield workload, [records[name] for name in contenders]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def times(value: float) -> str:
    return f"{number(value)}x"


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.{0 if count >= 1e8 else 1}f}"


def _both(record: Record) -> str:
    return f"{number(record.seconds)} s, {megabytes(record.working_bytes)} MB"


def markdown(header: Row, rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return "There are none."
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def figures(record: Record, baseline: Record | None) -> Row:
    """The cells under FIGURES_HEADER. Speed-up and saving are the baseline's figure over the record's."""
    speed = saving = first = ""
    if (
        baseline
        and baseline.status == "ok"
        and WORKLOADS[record.workload].order == WORKLOADS[baseline.workload].order
    ):
        speed, saving = (
            times(ratio(baseline, record, "seconds")),
            times(ratio(baseline, record, "working_bytes")),
        )
        first = times(ratio(record, baseline, "first_seconds"))
    memory = megabytes(record.peak_bytes), megabytes(record.working_bytes)
    error = "" if record.error is None else f"{record.error:.0e}"
    return number(record.seconds), speed, *memory, saving, number(record.first_seconds), first, error


def summary(results: Results) -> str:
    rows = []
    for name, contender in CONTENDERS.items():
        pairs = [pair for workload, pair in results.having(BASELINE, name) if workload in HEADLINE]
        if len(pairs) == len(HEADLINE):
            speed, working, peak, first = (
                geometric_mean([ratio(*pair, quantity) for pair in pairs])
                for quantity in ("seconds", "working_bytes", "peak_bytes", "first_seconds")
            )
            rows.append([contender.label, *map(times, (speed, working, peak, 1 / first))])
    header = "Speed-up", "Working memory saving", "Peak memory saving", "First-call ratio"
    return markdown([f"Geometric mean of {', '.join(HEADLINE)}", *header], rows)


def workloads(results: Results) -> str:
    sections = []
    for workload in results.workloads:
        if WORKLOADS[workload].variant_of:
            continue
        records = results.of(workload)
        rows = [[CONTENDERS[name].label, *figures(x, records.get(BASELINE))] for name, x in records.items()]
        sections.append(f"### {workload}\n\n{markdown(['Contender', *FIGURES_HEADER], rows)}")
    return "\n\n".join(sections)


def ahead(results: Results) -> str:
    rows = []
    for workload, (ours,) in results.having(DEFAULT):
        peers = [record for name, record in results.of(workload).items() if not CONTENDERS[name].is_loopgrad]
        faster = {CONTENDERS[p.contender].label for p in peers if ratio(ours, p, "seconds") > TIE}
        smaller = {CONTENDERS[p.contender].label for p in peers if ratio(ours, p, "working_bytes") > TIE}
        if peers:
            groups = faster - smaller, smaller - faster, faster & smaller
            rows.append([workload, *("; ".join(sorted(labels)) or "none" for labels in groups)])
    return markdown(["Workload", "Faster than loopgrad", "Smaller", "Both"], rows)


def _growth(name: str, before: Record, after: Record) -> Row:
    return [name, _both(after), *(times(ratio(after, before, q)) for q in ("seconds", "working_bytes"))]


def scaling(results: Results) -> str:
    rows = [
        _growth(workload + " with an inverse" * (name == INVERSE), results.of(workload)[name], larger)
        for workload in results.workloads
        for name, larger in results.of(workload, "x10").items()
        if name in results.of(workload)
    ]
    return markdown(["Workload", "Ten times as long", "Time", "Memory"], rows)


def variants(results: Results) -> str:
    rows = [
        _growth(f"{workload}, against {original}", plain, record)
        for workload, (record,) in results.having(DEFAULT)
        if (original := WORKLOADS[workload].variant_of) and (plain := results.of(original).get(DEFAULT))
    ]
    return markdown(["Variant", "loopgrad", "Time", "Memory"], rows)


def jit_compile(results: Results) -> str:
    rows = [
        [workload, *(times(ratio(auto, each, "seconds")) for each in forced)]
        for workload, (auto, *forced) in results.having(DEFAULT, "loopgrad-xla", "loopgrad-graph")
    ]
    return markdown(["Workload", "Speed of `jit_compile=True`", "Speed of `jit_compile=False`"], rows)


def absent(results: Results) -> str:
    grouped: dict[tuple[str, str], list[str]] = {}
    for r in results.records:
        if r.status != "ok":
            where = r.workload if r.size == results.size else f"{r.workload} ({r.size})"
            grouped.setdefault((CONTENDERS[r.contender].label, f"{r.status}: {r.reason}"), []).append(where)
    rows = [[label, ", ".join(names), why] for (label, why), names in grouped.items()]
    return markdown(["Contender", "Workloads", "Why there is no figure"], rows)


TABLES: dict[str, Callable[[Results], str]] = {
    table.__name__: table for table in (summary, ahead, scaling, jit_compile, variants, workloads, absent)
}

"""The Markdown tables of docs/benchmarks.md, from one run's records."""

from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean

from benchmarks.contenders import BASELINE, CONTENDERS, DEFAULT
from benchmarks.records import Record, ratio
from benchmarks.workloads import WORKLOADS

HEADLINE = ("energy", "xent", "lstm", "wave")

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


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _times(value: float) -> str:
    return f"{_number(value)}x"


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.{0 if count >= 1e8 else 1}f}"


def _both(record: Record) -> str:
    return f"{_number(record.seconds)} s, {_megabytes(record.working_bytes)} MB"


def _markdown(header: Row, rows: Sequence[Row]) -> str:
    if not rows:
        return "None in this run."
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def figures(record: Record, baseline: Record | None) -> Row:
    """The cells under FIGURES_HEADER. Speed-up and saving are the baseline's figure over the record's."""
    speed = saving = first = ""
    if (
        baseline
        and baseline.status == "ok"
        and WORKLOADS[record.workload].order == WORKLOADS[baseline.workload].order
    ):
        speed, saving = (
            _times(ratio(baseline, record, "seconds")),
            _times(ratio(baseline, record, "working_bytes")),
        )
        first = _times(ratio(record, baseline, "first_seconds"))
    memory = _megabytes(record.peak_bytes), _megabytes(record.working_bytes)
    error = "" if record.error is None else f"{record.error:.0e}"
    return _number(record.seconds), speed, *memory, saving, _number(record.first_seconds), first, error


def summary(results: Results) -> str:
    rows = []
    for name, contender in CONTENDERS.items():
        pairs = [pair for workload, pair in results.having(BASELINE, name) if workload in HEADLINE]
        if len(pairs) == len(HEADLINE):
            speed, working, peak, first = (
                geometric_mean([ratio(*pair, quantity) for pair in pairs])
                for quantity in ("seconds", "working_bytes", "peak_bytes", "first_seconds")
            )
            rows.append([contender.label, *map(_times, (speed, working, peak, 1 / first))])
    header = "Speed-up", "Working memory saving", "Peak memory saving", "First-call ratio"
    return _markdown([f"Geometric mean of {', '.join(HEADLINE)}", *header], rows)


def workloads(results: Results) -> str:
    sections = []
    for workload in results.workloads:
        if WORKLOADS[workload].variant_of:
            continue
        baseline, rows = results.of(workload).get(BASELINE), []
        for name, record in results.of(workload).items():
            label = CONTENDERS[name].label
            if CONTENDERS[name].workload_options:
                label += f" ({', '.join(f'{key}={value}' for key, value in record.options.items())})"
            rows.append([label, *figures(record, baseline)])
        sections.append(f"### {workload}\n\n{_markdown(['Contender', *FIGURES_HEADER], rows)}")
    return "\n\n".join(sections)


def ahead(results: Results) -> str:
    rows = []
    for workload, (ours,) in results.having(DEFAULT):
        peers = [record for name, record in results.of(workload).items() if not CONTENDERS[name].is_loopgrad]
        better = [p for p in peers if ratio(p, ours, "seconds") < 1 and ratio(p, ours, "working_bytes") < 1]
        if peers:
            text = "; ".join(f"{CONTENDERS[p.contender].label} ({_both(p)})" for p in better)
            rows.append([workload, _both(ours), text or "none"])
    return _markdown(["Workload", "loopgrad", "Peers both smaller and faster"], rows)


def first_call(results: Results) -> str:
    rows = [
        [workload, *(_number(r.first_seconds) for r in pair), _times(ratio(*pair, "first_seconds"))]
        for workload, pair in results.having(DEFAULT, BASELINE)
    ]
    return _markdown(["Workload", "loopgrad, s", "tf.while_loop, s", "Ratio"], rows)


def _growth(name: str, before: Record, after: Record) -> Row:
    quantities = "seconds", "working_bytes", "first_seconds"
    return [name, _both(before), _both(after), *(_times(ratio(after, before, q)) for q in quantities)]


def scaling(results: Results) -> str:
    rows = [
        _growth(workload, record, larger)
        for workload, (record,) in results.having(DEFAULT)
        if (larger := results.of(workload, "x10").get(DEFAULT))
    ]
    return _markdown(
        ["Workload", "loopgrad", "Ten times as long", "Time", "Working memory", "First call"], rows
    )


def variants(results: Results) -> str:
    rows = [
        _growth(f"{workload} against {original}", plain, record)
        for workload, (record,) in results.having(DEFAULT)
        if (original := WORKLOADS[workload].variant_of) and (plain := results.of(original).get(DEFAULT))
    ]
    return _markdown(["loopgrad on", "Original", "Variant", "Time", "Working memory", "First call"], rows)


def equinox(results: Results) -> str:
    rows = [
        [workload, str(count), _both(ours), _both(theirs), _times(ratio(theirs, ours, "seconds"))]
        for count in (16, 64)
        for workload, (ours, theirs) in results.having(f"loopgrad-{count}", f"equinox-{count}")
    ]
    return _markdown(["Workload", "Checkpoints", "loopgrad", "Equinox", "Speed-up"], rows)


def jit_compile(results: Results) -> str:
    rows = []
    for workload, records in results.having(DEFAULT, "loopgrad-xla", "loopgrad-graph"):
        auto, *forced = seconds = [record.seconds for record in records]
        rows.append([workload, *map(_number, seconds), _times(auto / min(forced))])
    return _markdown(["Workload", '`"auto"`, s', "`True`, s", "`False`, s", '`"auto"` over the better'], rows)


def absent(results: Results) -> str:
    grouped: dict[tuple[str, str], list[str]] = {}
    for r in results.records:
        if r.status != "ok":
            where = r.workload if r.size == results.size else f"{r.workload} ({r.size})"
            grouped.setdefault((CONTENDERS[r.contender].label, f"{r.status}: {r.reason}"), []).append(where)
    rows = [[label, ", ".join(names), why] for (label, why), names in grouped.items()]
    return _markdown(["Contender", "Workloads", "Why there is no figure"], rows)


TABLES: dict[str, Callable[[Results], str]] = {
    table.__name__: table
    for table in (summary, ahead, first_call, scaling, equinox, jit_compile, variants, workloads, absent)
}

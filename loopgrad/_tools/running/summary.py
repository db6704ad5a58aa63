"""Converts every function of a script, and prints at its end what that has done."""

import atexit
import inspect
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from loopgrad._api.convert import checked_conversion
from loopgrad._base.units import format_bytes
from loopgrad._convert import enclosing, split_reports
from loopgrad._convert.recomputing.reports import FORWARD, WITHIN
from loopgrad._planner import call_sites
from loopgrad._tools.tables import Table

_MOST_ROWS = 10


@dataclass
class _Row:
    """The last trace of a function."""

    name: str
    source: str
    graph: "weakref.ref[tf.Graph]"
    loops: int = 0
    loops_left: int = 0
    splits: int = 0
    stretches: int = 0
    predicted_bytes: int | None = None

    def count(self) -> None:
        """Read the graph, if it still exists. A gradient that is taken of it later adds its plan."""
        if (graph := self.graph()) is None:
            return
        found = list(call_sites.find(graph.get_operations()))
        self.loops = sum(each.site is not None for each in found)
        self.loops_left = sum(map(call_sites.is_left, found))
        graphs = list(call_sites.graphs_of(graph))
        self.splits = sum(bool(x.counts) for each in graphs for x in split_reports.DONE.of(each) or ())
        plans = list(filter(None, (note.of(each) for each in graphs for note in (WITHIN, FORWARD))))
        self.stretches = sum(len(plan.stretches) for plan in plans)
        self.predicted_bytes = plans[0].predicted_bytes if plans else None

    @property
    def counts(self) -> tuple[int, int, int, int]:
        return self.loops, self.loops_left, self.splits, self.stretches


def start(memory_limit: int | None) -> None:
    rows, process = dict[tuple[str, str], _Row](), os.getpid()

    def note(graph: tf.Graph, function: Callable[..., Any]) -> None:
        code = getattr(inspect.unwrap(function), "__code__", None)
        source = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code else ""
        row = _Row(graph.name, source, weakref.ref(graph))
        row.count()
        if any(row.counts) or (row.name, source) not in rows:
            rows[row.name, source] = row

    enclosing.convert_everything(checked_conversion("auto", memory_limit, None, "auto", False), note)
    atexit.register(lambda: os.getpid() == process and print(_summary(list(rows.values())), file=sys.stderr))


def _summary(rows: list[_Row]) -> str:
    for row in rows:
        row.count()
    changed = sorted((row for row in rows if any(row.counts)), key=lambda row: -sum(row.counts))
    if not rows:
        return "loopgrad: no tf.function has taken a gradient. Eager code runs as it is."
    title = f"loopgrad: {len(rows):,} function{'s' * (len(rows) > 1)} with a gradient"
    if not changed:
        return f"{title}. Nothing was large enough to change."
    cells = [
        (row.name, row.source, *row.counts, format_bytes(row.predicted_bytes) if row.stretches else "")
        for row in changed[:_MOST_ROWS]
    ]
    notes = [f"{len(changed) - len(cells):,} more were changed."] * (len(changed) > len(cells))
    notes += [f"{len(rows) - len(changed):,} held little, and stayed as they were."] * (
        len(rows) > len(changed)
    )
    columns = "function", "source", "loops", "loops left", "splits", "stretches", "predicted memory"
    return f"{title}\n{Table(columns, cells, '<<>>>>>', notes=notes).text()}"

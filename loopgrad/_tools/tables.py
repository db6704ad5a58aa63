"""Tables that print in a terminal and in a notebook, and the figures that go in them."""

import abc
import html
from collections.abc import Sequence
from dataclasses import dataclass


def format_seconds(seconds: float) -> str:
    """Three significant digits, such as "12.5 ms"."""
    if seconds >= 999.5:
        return f"{seconds:.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


@dataclass(frozen=True)
class Table:
    """Rows of cells, each shown with `str`.

    Attributes:
      columns: The headings. Empty for a table with no heading row.
      rows: Rows of equal length.
      align: "<" or ">" for each column. Columns beyond its end are aligned left.
      title: A line above the table.
      notes: Lines below it.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    align: str = ""
    title: str = ""
    notes: Sequence[str] = ()

    def text(self) -> str:
        grid = [[str(cell) for cell in row] for row in (self.columns, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        if self.columns:
            grid.insert(1, ["-" * width for width in widths])
        sides = self.align.ljust(len(widths), "<")
        cells = ([f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths)] for row in grid)
        lines = ["  ".join(row).rstrip() for row in cells]
        return "\n".join(([self.title] if self.title else []) + lines + list(self.notes))

    def html(self) -> str:
        def row(tag: str, cells: Sequence[object]) -> str:
            sides = ["right" if side == ">" else "left" for side in self.align.ljust(len(cells), "<")]
            texts = (html.escape(str(cell)) for cell in cells)
            parts = (f'<{tag} style="text-align: {side}">{text}</{tag}>' for text, side in zip(texts, sides))
            return f"<tr>{''.join(parts)}</tr>"

        title = f"<p><b>{html.escape(self.title)}</b></p>" if self.title else ""
        head = f"<thead>{row('th', self.columns)}</thead>" if self.columns else ""
        body = "".join(row("td", cells) for cells in self.rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"{title}<table>{head}<tbody>{body}</tbody></table>{notes}"


class Report(abc.ABC):
    """A result that shows itself as tables. A dataclass that derives from it needs `repr=False`."""

    @abc.abstractmethod
    def _tables(self) -> Sequence[Table]:
        """The tables to show, in order."""

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "\n".join(table.html() for table in self._tables())

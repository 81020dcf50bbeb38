"""Results for people: as aligned lines, and as HTML for a notebook."""

import re
from collections.abc import Sequence

from .text import printable

Row = tuple[str, ...]

_PARTICULARS = re.compile(r"(?<!\w)'.*?'(?!\w)|\[[\d, ]*\]|\d+")  # quoted names, shapes and numbers
_MOST_ALIKE, _EXAMPLES = 8, 3
_MOST_ROWS = 300  # a notebook stores what it shows
_CELL = '<td style="text-align: left; white-space: pre; padding: 0.1em 0.75em">'


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def columns(rows: Sequence[Row]) -> list[str]:
    """Rows with their cells aligned. A very wide cell does not widen its column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [
        max((len(row[at]) for row in cells if len(row) > at + 1 and len(row[at]) <= 72), default=0)
        for at in range(max(map(len, cells), default=0))
    ]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip() for row in cells]


def abridged(notes: Sequence[str]) -> list[str]:
    """The notes to show. Of many that differ only in their names and numbers, the first few stand for the rest.

    >>> abridged([f"'w{number}' overflows." for number in range(50)] + ["It is old."])[2:]
    ["'w2' overflows. (And 47 more such notes.)", 'It is old.']
    """
    alike: dict[str, list[str]] = {}
    for text in dict.fromkeys(notes):
        alike.setdefault(_PARTICULARS.sub("", text), []).append(text)
    shown = {text: text for text in notes}
    for group in alike.values():
        if len(group) > _MOST_ALIKE:
            last, *hidden = group[_EXAMPLES - 1 :]
            shown[last] += f" (And {len(hidden):,} more such notes.)"
            for text in hidden:
                del shown[text]
    return list(shown.values())


def as_html(heading: str, rows: Sequence[Row]) -> str:
    """A table under a heading. All its text is escaped, and is code, in which no notebook looks for $math$."""
    import html

    def code(text: str) -> str:
        return f"<code>{html.escape(printable(text))}</code>" if text else ""

    shown = list(rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        shown.append((f"... and {counted(len(rows) - _MOST_ROWS, 'more row')}",))
    lines = ["<tr>" + "".join(f"{_CELL}{code(cell)}</td>" for cell in row) + "</tr>" for row in shown]
    table = f'<div style="max-height: 30em; overflow: auto"><table>{"".join(lines)}</table></div>' if lines else ""
    return f"<div><p><b>{code(heading)}</b></p>{table}</div>"

"""What a comparison found."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._ir.display import Row, as_html, columns
from ..._ir.paths import Path, path_text, quote_path


@dataclass(frozen=True, kw_only=True)
class Change:
    """A path that both checkpoints have, with other bits. The figures are None where elements cannot be compared."""

    path: Path
    a: str  # a tensor's dtype and shape, or a plain value
    b: str
    elements: int | None = None
    differing: int | None = None  # elements with other bits or, given a tolerance, beyond it
    max_abs: float | None = None
    max_rel: float | None = None  # relative to `b`
    same_as: Path | None = None  # where `a` has the bits that `b` has here, as after a swap


@dataclass(frozen=True, kw_only=True)
class Diff:
    """What it takes to get from `a` to `b`. It is true if they differ, as a list of differences would be."""

    added: tuple[Path, ...] = ()
    removed: tuple[Path, ...] = ()
    renamed: tuple[tuple[Path, Path], ...] = ()  # the same bits under another name
    changed: tuple[Change, ...] = ()
    tolerated: tuple[Change, ...] = ()  # other bits, but within the tolerance
    identical: int = 0

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.renamed or self.changed)

    def __str__(self) -> str:
        """What `ckport diff` prints."""
        return "\n".join([*columns(list(_rows(self))), _summary(self)])

    def __repr__(self) -> str:
        return f"<Diff {_summary(self)}>"

    def _repr_html_(self) -> str:
        return as_html(_summary(self), list(_rows(self)))


def _name(path: Path) -> str:
    return path_text(path) or "(root)"


def _rows(found: Diff) -> Iterator[Row]:
    yield from (("removed", _name(path)) for path in found.removed)
    yield from (("added", _name(path)) for path in found.added)
    for old, new in found.renamed:
        yield "renamed", _name(old), f"-> {_name(new)}: same bits under another name"
    yield from (("changed", _name(change.path), _describe(change)) for change in found.changed)


def _describe(change: Change) -> str:
    facts = [change.a if change.a == change.b else f"{change.a} -> {change.b}"]
    if change.differing is not None:
        facts.append(f"{change.differing:,} of {change.elements:,} differ")
    if change.max_abs is not None:
        facts.append(f"max abs error {change.max_abs:.3g}, max rel error {change.max_rel:.3g}")
    if change.same_as is not None:
        facts.append(f"same bits as {quote_path(change.same_as)} of A")
    return ", ".join(facts)


def _summary(found: Diff) -> str:
    counts = {name: len(getattr(found, name)) for name in ("removed", "added", "renamed", "changed")}
    facts = [f"{count:,} {name}" for name, count in counts.items() if count]
    if found.tolerated:
        largest = max(change.max_abs or 0 for change in found.tolerated)
        facts.append(f"{len(found.tolerated):,} within tolerance (max abs error {largest:.3g})")
    return f"{'Different' if found else 'Equal'}: {', '.join([*facts, f'{found.identical:,} identical'])}"

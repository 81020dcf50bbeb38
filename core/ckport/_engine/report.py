"""What a conversion did."""

from dataclasses import dataclass
from typing import NamedTuple

from .._ir import layers
from .._ir.checkpoint import Checkpoint, paths_by_tensor
from .._ir.display import Row, abridged, as_html, columns, counted, size
from .._ir.paths import path_text
from .._ir.tensor import Tensor
from .._ir.text import printable, some

_FOLDED_FROM = 3  # layers


@dataclass(frozen=True, kw_only=True)
class Report:
    """What was written or, after a dry run, what would be."""

    source: str | None
    destination: str
    source_format: str | None
    format: str
    step: int | float | None
    tensors: int
    bytes: int
    verified: bool = False
    dry_run: bool = False
    files: tuple[str, ...] = ()  # written, relative to the directory that holds `destination`
    replaced: tuple[str, ...] = ()  # each file that was overwritten, or removed with the checkpoint that it was of
    pruned: tuple[str, ...] = ()  # the files and directories of the steps that keep= removed
    notes: tuple[str, ...] = ()
    losses: tuple[str, ...] = ()  # the notes that `strict` refuses
    #: After a dry run: (the source's paths, the result's name, its dtype and shape). A dropped tensor has no name.
    paths: tuple[tuple[tuple[str, ...], str | None, str], ...] = ()
    steps: tuple["Report", ...] = ()  # with step="all", one for each step

    def __str__(self) -> str:
        return "\n".join([printable(closing_line(self)), *columns(self._remarks())])

    def __repr__(self) -> str:
        return f"<Report: {printable(closing_line(self))}>"

    def _repr_html_(self) -> str:
        return as_html(closing_line(self), [*self._remarks(), *path_rows(self)])

    def _remarks(self) -> list[Row]:
        losses = set(self.losses)
        notes = [("loss", text) for text in abridged(self.losses)]
        notes += [("note", text) for text in abridged([text for text in self.notes if text not in losses])]
        verbs = ("would replace", "would prune") if self.dry_run else ("replaced", "pruned")
        removals = zip(verbs, (self.replaced, self.pruned), strict=True)
        return [*notes, *((verb, some(names)) for verb, names in removals if names)]


def closing_line(report: Report) -> str:
    facts = [report.format, counted(report.tensors, "tensor"), size(report.bytes)]
    if report.verified:
        facts.append("verified")
    if report.losses:
        facts.append(counted(len(report.losses), "loss"))
    verb = "Would write" if report.dry_run else "Wrote"
    origin = "" if report.source is None else f" from {report.source}"
    return f"{verb} {report.destination}{origin} ({', '.join(facts)})"


class _Traced(NamedTuple):
    """An item of `Report.paths`."""

    sources: tuple[str, ...]
    result: str | None
    form: str  # the dtype and the shape


def path_rows(report: Report) -> list[Row]:
    """What each path becomes, with one row for all the layers that fare alike."""
    alike: dict[object, list[_Traced]] = {}
    for each in map(_Traced._make, report.paths):
        sources = frozenset(map(layers.unnumbered, each.sources))
        result = None if each.result is None else layers.unnumbered(each.result)
        alike.setdefault((sources, result, each.form), []).append(each)
    rows: list[Row] = []
    for group in alike.values():
        rows += [_row(group)] if _can_share_a_row(group) else [_row([each]) for each in group]
    return rows


def _can_share_a_row(group: list[_Traced]) -> bool:
    if len(group) < _FOLDED_FROM:
        return False
    name = layers.folded([each.sources[0] if each.result is None else each.result for each in group])
    return "..." not in name  # which would hide some of the numbers


def _row(group: list[_Traced]) -> Row:
    sources: list[str] = []
    for names in layers.by_layer(name for each in group for name in each.sources):
        sources += [layers.folded(names)] if len(names) >= _FOLDED_FROM else names
    results = [each.result for each in group if each.result is not None]
    return " + ".join(sources) or "(new)", "->", layers.folded(results) if results else "(dropped)", group[0].form


def trace(source: Checkpoint, result: Checkpoint) -> tuple[tuple[tuple[str, ...], str | None, str], ...]:
    """What each tensor of `source` has become in `result`."""
    names = {tensor: list(map(path_text, paths)) for tensor, paths in paths_by_tensor(source).items()}

    def origins(tensor: Tensor) -> list[str]:
        return names.get(tensor) or [name for parent in tensor.parents for name in origins(parent)]

    rows = [(tuple(dict.fromkeys(origins(t))), path_text(path), str(t)) for path, t in result.tensors.items()]
    used = {name for row in rows for name in row[0]}
    dropped = [((name,), None, str(tensor)) for tensor, each in names.items() for name in each if name not in used]
    return (*rows, *dropped)

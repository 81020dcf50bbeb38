"""What a conversion did."""

from dataclasses import dataclass

from .._ir import layers
from .._ir.checkpoint import Checkpoint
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


def path_rows(report: Report) -> list[Row]:
    """What each path becomes, with one row for all the layers that fare alike."""
    alike: dict[object, list[tuple[tuple[str, ...], str | None, str]]] = {}
    for old, new, what in report.paths:
        likeness = frozenset(map(layers.unnumbered, old)), new and layers.unnumbered(new), what
        alike.setdefault(likeness, []).append((old, new, what))
    rows: list[Row] = []
    for group in alike.values():
        names = [new or old[0] for old, new, _ in group]
        is_folded = len(group) >= _FOLDED_FROM and "..." not in layers.folded(names)  # which would hide some
        for run in [group] if is_folded else [[each] for each in group]:
            sources = layers.by_layer(name for old, _, _ in run for name in old)
            results = [new for _, new, _ in run if new is not None]
            before = " + ".join(
                layers.folded(each) if len(each) >= _FOLDED_FROM else " + ".join(each) for each in sources
            )
            rows.append((before or "(new)", "->", layers.folded(results) if results else "(dropped)", run[0][2]))
    return rows


def trace(source: Checkpoint, result: Checkpoint) -> tuple[tuple[tuple[str, ...], str | None, str], ...]:
    """What each tensor of `source` has become in `result`."""
    names: dict[Tensor, list[str]] = {}
    for path, tensor in source.tensors.items():
        names.setdefault(tensor, []).append(path_text(path))

    def origins(tensor: Tensor) -> list[str]:
        return names.get(tensor) or [name for parent in tensor.parents for name in origins(parent)]

    rows = [(tuple(dict.fromkeys(origins(t))), path_text(path), str(t)) for path, t in result.tensors.items()]
    used = {name for row in rows for name in row[0]}
    dropped = [((name,), None, str(tensor)) for tensor, each in names.items() for name in each if name not in used]
    return (*rows, *dropped)

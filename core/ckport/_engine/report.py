"""What a conversion did."""

from dataclasses import dataclass

from .._ir.checkpoint import Checkpoint
from .._ir.paths import path_text
from .._ir.tensor import Tensor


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

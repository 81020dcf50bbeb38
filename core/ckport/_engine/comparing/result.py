"""What a comparison found."""

from dataclasses import dataclass

from ..._ir.paths import Path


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

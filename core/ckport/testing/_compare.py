"""Exact comparison, by the bytes themselves."""

from .._ir.checkpoint import Checkpoint, paths_by_tensor
from .._ir.paths import Path, quote_path
from .._ir.tensor import Tensor
from .._ir.tree import Empty, describe


def difference(found: Checkpoint, wanted: Checkpoint, *, structure: bool = True) -> str | None:
    """The first way in which two checkpoints differ. `structure` adds kinds and ties."""
    for path in wanted:
        if path not in found:
            return f"{quote_path(path)} is missing"
    for path, leaf in found.items():
        if path not in wanted:
            return f"{quote_path(path)} is unexpected"
        other = wanted[path]
        if describe(leaf) != describe(other) or (structure and isinstance(leaf, Empty) and leaf != other):
            return f"{quote_path(path)} is {leaf!r}, not {other!r}"
        if isinstance(leaf, Tensor) and isinstance(other, Tensor) and leaf.data.read() != other.data.read():
            return f"{quote_path(path)} has different bytes"
    if structure and _kinds(found) != _kinds(wanted):
        return f"the containers are {_kinds(found)}, not {_kinds(wanted)}"
    if structure and _ties(found) != _ties(wanted):
        return f"the ties are {_ties(found)}, not {_ties(wanted)}"
    return None


def assert_same(found: Checkpoint, wanted: Checkpoint) -> None:
    """Assert equal paths, values, dtypes, shapes, bytes, container kinds and ties."""
    if (problem := difference(found, wanted)) is not None:
        raise AssertionError(problem)


def _kinds(ckpt: Checkpoint) -> dict[Path, object]:
    return {path: kind for path, kind in ckpt.kinds.items() if kind != Empty().kind}


def _ties(ckpt: Checkpoint) -> set[frozenset[Path]]:
    return {frozenset(paths) for paths in paths_by_tensor(ckpt).values() if len(paths) > 1}

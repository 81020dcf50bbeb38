"""Tied weights under `like=`. A state dict has each name of one, and a file often only the first."""

from __future__ import annotations

from .._ir.checkpoint import Checkpoint, paths_by_tensor
from .._ir.notes import note
from .._ir.paths import Path, path_text, quote_path, untyped
from .._ir.text import some


def tied_like(ckpt: Checkpoint, template: Checkpoint) -> Checkpoint:
    """The checkpoint with just those names of each tied tensor that the template has."""
    added, spare = _unshared_names(template, ckpt), _unshared_names(ckpt, template)
    if not added and not spare:
        return ckpt
    # Outside one state dict, a template may hold one array twice only because training has not begun.
    if far := [path for path, twin in added.items() if untyped(path[:-1]) != untyped(twin[:-1])]:
        pairs = some(f"{quote_path(path)} from {quote_path(added[path])}" for path in far)
        note(f"The source lacks what the template ties to another tensor, so it was taken from that: {pairs}.")
    if spare:
        note(f"The template has tied tensors under one name only, so {some(map(quote_path, spare))} was left out.")
    leaves = {path: leaf for path, leaf in ckpt.items() if path not in spare}
    return ckpt.replace(leaves | {_beside(twin, path): ckpt[twin] for path, twin in added.items()})


def _unshared_names(tying: Checkpoint, other: Checkpoint) -> dict[Path, Path]:
    """The names of ties in `tying` that `other` lacks, each with the path at which `other` has that tensor."""
    ties = [paths for paths in paths_by_tensor(tying).values() if len(paths) > 1]
    theirs = {untyped(path): path for path in other.tensors} if ties else {}
    found: dict[Path, Path] = {}
    for paths in ties:
        twin = next((theirs[untyped(path)] for path in paths if untyped(path) in theirs), None)
        found |= {path: twin for path in paths if twin is not None and _has_room(other, path)}
    return found


def _has_room(ckpt: Checkpoint, path: Path) -> bool:
    """Whether it has nothing at the path, and no leaf on the way there."""
    texts = [path_text(path[:end]) for end in range(1, len(path) + 1)]
    return texts[-1] not in ckpt and not any(text in ckpt and not ckpt.children(text) for text in texts[:-1])


def _beside(twin: Path, path: Path) -> Path:
    """`path`, with the keys that it shares with `twin` of that one's types."""
    shared = next((at for at, (a, b) in enumerate(zip(untyped(twin), untyped(path), strict=False)) if a != b), 0)
    return (*twin[:shared], *path[shared:])

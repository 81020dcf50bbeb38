"""Finding, in other checkpoints, the counterparts of the source's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from ckport import Checkpoint, Error, Path, Tensor, Transform, quote_path

from ..common import exists, located

MOST_LISTED = 24


def across(
    others: Sequence[Checkpoint],
    at: Path,
    combine: Callable[[Sequence[Tensor]], Tensor],
    fits: Callable[[Tensor, Tensor], bool],
) -> Transform:
    """`combine` of the tensors that the source and the others have at each path."""

    def apply(ckpt: Checkpoint) -> Checkpoint:
        if not others:
            return ckpt
        root = ckpt.find(shared_subtrees(ckpt, others[0], at)[0])
        ours = ckpt.subtree(root)
        columns = [_counterparts(ours, shared_subtrees(ckpt, other, at)[1], root, fits) for other in others]
        once = cache(combine)  # what is tied in every checkpoint stays tied
        combined = {path: once((tensor, *(each[path] for each in columns))) for path, tensor in ours.tensors.items()}
        return ckpt.graft(root, ours.replace({**ours, **combined}))

    return apply


def shared_subtrees(ckpt: Checkpoint, other: Checkpoint, at: Path) -> tuple[Path, Checkpoint]:
    """The place in the source, and the part of the other, that `at` names.

    Either may be that subtree already: the source after `subtree`, the other if it was saved alone.
    """
    inside = located(other, at)
    theirs = other.subtree(inside) if exists(other, inside) else other
    texts = {_with_text_keys(path) for path in theirs}

    def shared(root: Path) -> int:
        return sum(path[: len(root)] == root and _with_text_keys(path[len(root) :]) in texts for path in ckpt)

    root = located(ckpt, at)
    if shared(()) <= shared(root):
        return root, theirs
    return (), other.subtree(at)


def _counterparts(
    ours: Checkpoint, theirs: Checkpoint, root: Path, fits: Callable[[Tensor, Tensor], bool]
) -> dict[Path, Tensor]:
    """Their tensor for each of ours. Every difference is listed at once."""
    unused = {_with_text_keys(path): tensor for path, tensor in theirs.tensors.items()}
    found, problems = {}, []
    for path, leaf in ours.items():
        tensor = unused.pop(_with_text_keys(path), None)
        if not isinstance(leaf, Tensor):
            continue
        if tensor is not None and fits(leaf, tensor):
            found[path] = tensor
        else:
            problems.append(f"{quote_path(root + path)} is {leaf} in the source and {tensor or 'no tensor'} there")
    problems += [
        f"{quote_path(root + path)} is {tensor} there and not in the source" for path, tensor in unused.items()
    ]
    if problems:
        more = problems[1:MOST_LISTED]
        if len(problems) > MOST_LISTED:
            more.append(f"and {len(problems) - MOST_LISTED} more")
        raise Error(
            f"{source_name(theirs)} does not fit: {problems[0]}",
            more,
            remedy="Name a part that they share with at=PATH.",
        )
    return found


def _with_text_keys(path: Path) -> Path:
    """The same for a key 0 and a key "0", which formats do not agree on."""
    return tuple(map(str, path))


def source_name(other: Checkpoint) -> str:
    return str(other.metadata.source or "the other checkpoint")

"""Transforms of several checkpoints. The core opens the others, at `step`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from ckport import (
    Checkpoint,
    Context,
    Error,
    Kind,
    Node,
    Path,
    Tensor,
    Transform,
    argument,
    dtypes,
    note,
    path_text,
    quote_path,
)
from ckport.text import some

from ..messages import listed
from .common import exists, from_nodes, located, stacked
from .lora import has_lora_names

_MOST_LISTED = 24


def stack(*others: Checkpoint, at: Path = (), step: str | None = None) -> Transform:
    """Stack each tensor with those of the OTHERS, along a new first axis. `index` takes a member out again.

    Plain values and sidecar files come from the source. at= limits it to one subtree; step= is the others' step.

    Example: -t 'stack member_b member_c'
    """
    if not others:
        raise Error("it needs the other checkpoints, as in 'stack member_b member_c'.")
    return _across(others, at, stacked, fits=lambda ours, theirs: str(ours) == str(theirs))


def average(
    *others: Checkpoint,
    last: int | None = None,
    weights: tuple[float, ...] = (),
    normalize: bool = True,
    at: Path = (),
    step: str | None = None,
    context: Context,
) -> Transform:
    """Average each floating-point tensor with those of the OTHERS, or over the last= steps of the source's run.

    The sum is taken in float64, and the result has the source's dtype. Integers and plain values come from the source.
    weights= has one for each checkpoint, the source's or the newest step's first. They are divided by their sum, unless
    that is 0 or normalize=false. at= limits it to one subtree; step= is the others' step.

    Example: -t 'average other.pt'
    """
    if bool(others) == (last is not None):
        raise Error("it takes either other checkpoints or last=N.")
    if last is not None:
        if last < 1 or step is not None:
            raise Error(
                f"last= counts steps back from the source's, which {argument('step')} chooses",
                remedy="It must be 1 or more.",
            )
        others = tuple(context.history(last, inclusive=True))
        note(f"average took the steps {some((other.metadata.step for other in others), 12)} of the source's run.")
    shares, divisor = _shares(weights, last or len(others) + 1, normalize)

    def fits(ours: Tensor, theirs: Tensor) -> bool:
        wide = _accumulator(ours)
        return wide is None or (wide, ours.shape) == (_accumulator(theirs), theirs.shape)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        rest, factors = others, shares
        if last is not None and _is_final_model(ckpt, others[0]):
            factors = (0.0, *shares)  # it gives only what is not averaged
        elif last is not None:
            rest = others[1:]  # the first is the source, before any other transform
        return _across(rest, at, partial(_mean, factors, divisor), fits)(ckpt)

    return apply


def merge(other: Checkpoint, *, at: Path = (), step: str | None = None) -> Transform:
    """Fill the paths that the source lacks from OTHER, and report them. What the source has stays as it is.

    at= limits it to one subtree; step= is the other's step.

    Example: -t 'merge fresh_init.msgpack'
    """

    def apply(ckpt: Checkpoint) -> Checkpoint:
        if has_lora_names(other) and not has_lora_names(ckpt):
            _point_to_lora(ckpt, other)
        root, theirs = _meeting(ckpt, other, at)
        tree, filled = theirs.to_nodes(), [root]
        if exists(ckpt, root):
            filled.clear()
            tree = _filled(ckpt.subtree(root).to_nodes(), tree, root, filled)
        result = ckpt.graft(root, from_nodes(tree, ckpt))
        leaves = [path for path in result if path not in ckpt]
        names = leaves if len(leaves) <= _MOST_LISTED else filled
        note(f"merge filled from {_name(other)}: {listed(names, _MOST_LISTED) or 'nothing, as nothing is missing'}.")
        return result

    return apply


def _point_to_lora(ckpt: Checkpoint, adapter: Checkpoint) -> None:
    """Only a model that PEFT has wrapped has any use for the adapter's own names."""
    remedy = f"To merge it into the weights, pass {argument('transforms', f'lora {_name(adapter)}')}."
    ours, theirs = (any(path_text(path).startswith("base_model") for path in each.tensors) for each in (ckpt, adapter))
    if theirs and not ours:
        raise Error("that is a LoRA adapter, and merge would only put its tensors beside the model's", remedy=remedy)
    note(f"merge put the adapter's tensors beside the model's. {remedy}")


def _accumulator(tensor: Tensor) -> str | None:
    return "float64" if dtypes.is_float(tensor.dtype) else "complex128" if tensor.dtype.startswith("complex") else None


def _is_final_model(ckpt: Checkpoint, step: Checkpoint) -> bool:
    """Whether it is the directory that holds the steps, as a Trainer's is at the end."""
    return step.metadata.source is not None and step.metadata.source.parent == ckpt.metadata.source


def _shares(weights: tuple[float, ...], count: int, normalize: bool) -> tuple[tuple[float, ...], float]:
    """What each checkpoint is multiplied by, and what their sum is divided by."""
    if weights and len(weights) != count:
        raise Error(f"weights= has {len(weights)} numbers for {count} checkpoints", remedy="The source's comes first.")
    if weights and (not any(weights) or not all(map(math.isfinite, weights))):
        raise Error("weights= must be finite numbers, and not all 0.")
    shares = weights or (1.0,) * count
    total = math.fsum(shares)
    if not normalize or abs(total) < 1e-12 * max(map(abs, shares)):  # a difference, such as a task vector
        return shares, 1.0
    if weights and not math.isclose(total, 1):
        note(f"average divided the weights by their sum, {total:g}. normalize=false takes them as they are.")
    return shares, total


def _mean(shares: Sequence[float], divisor: float, tensors: Sequence[Tensor]) -> Tensor:
    first, wide = tensors[0], _accumulator(tensors[0])
    if wide is None:
        return first
    # What counts for nothing is not read, and its NaNs stay out.
    counting = [tensor for tensor, share in zip(tensors, shares, strict=True) if share]
    mean = partial(_mean_of_blocks, wide, first.dtype, tuple(filter(None, shares)), divisor)
    return Tensor.from_function(mean, *counting, dtype=first.dtype, elementwise=True)


def _mean_of_blocks(wide: str, dtype: str, shares: Sequence[float], divisor: float, *blocks: Any) -> Any:
    import numpy as np

    with np.errstate(all="ignore"):
        pairs = zip(blocks, shares, strict=True)
        terms = (block.astype(wide) if share == 1 else block.astype(wide) * share for block, share in pairs)
        total = next(terms)
        for term in terms:
            total += term
        total /= divisor
        result = total.astype(dtypes.to_numpy(dtype))
        can_overflow = sum(map(abs, shares)) > abs(divisor) * (1 + 1e-9)  # a true mean lies between its terms
        if can_overflow and (np.isfinite(total) & ~np.isfinite(result)).any():
            note(f"With these weights, some values overflow {dtype}.", loss=True)
        return result


def _across(
    others: Sequence[Checkpoint],
    at: Path,
    combine: Callable[[Sequence[Tensor]], Tensor],
    fits: Callable[[Tensor, Tensor], bool],
) -> Transform:
    """`combine` of the tensors that the source and the others have at each path."""

    def apply(ckpt: Checkpoint) -> Checkpoint:
        if not others:
            return ckpt
        root = ckpt.find(_meeting(ckpt, others[0], at)[0])
        ours = ckpt.subtree(root)
        columns = [_counterparts(ours, _meeting(ckpt, other, at)[1], root, fits) for other in others]
        once = cache(combine)  # what is tied in every checkpoint stays tied
        combined = {path: once((tensor, *(each[path] for each in columns))) for path, tensor in ours.tensors.items()}
        return ckpt.graft(root, ours.replace({**ours, **combined}))

    return apply


def _meeting(ckpt: Checkpoint, other: Checkpoint, at: Path) -> tuple[Path, Checkpoint]:
    """The place in the source, and the part of the other, that `at` names.

    Either may be that subtree already: the source after `subtree`, the other if it was saved alone.
    """
    inside = located(other, at)
    theirs = other.subtree(inside) if exists(other, inside) else other
    texts = {_text(path) for path in theirs}

    def shared(root: Path) -> int:
        return sum(path[: len(root)] == root and _text(path[len(root) :]) in texts for path in ckpt)

    root = located(ckpt, at)
    if shared(()) <= shared(root):
        return root, theirs
    return (), other.subtree(at)


def _counterparts(
    ours: Checkpoint, theirs: Checkpoint, root: Path, fits: Callable[[Tensor, Tensor], bool]
) -> dict[Path, Tensor]:
    """Their tensor for each of ours. Every difference is listed at once."""
    unused = {_text(path): tensor for path, tensor in theirs.tensors.items()}
    found, problems = {}, []
    for path, leaf in ours.items():
        tensor = unused.pop(_text(path), None)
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
        more = problems[1:_MOST_LISTED] + [f"and {len(problems) - _MOST_LISTED} more"] * (len(problems) > _MOST_LISTED)
        raise Error(
            f"{_name(theirs)} does not fit: {problems[0]}", more, remedy="Name a part that they share with at=PATH."
        )
    return found


def _filled(ours: Any, theirs: Any, path: Path, filled: list[Path]) -> Any:
    """Our tree with what only theirs has, whose paths are added to `filled`."""
    if isinstance(ours, Node) and isinstance(theirs, Node):
        keys = {str(key): key for key in ours}
        merged = dict(ours)
        for key, child in theirs.items():
            if str(key) in keys:
                key = keys[str(key)]
                merged[key] = _filled(ours[key], child, (*path, key), filled)
            else:
                key = int(key) if ours.kind.is_sequence and str(key).isdecimal() else key
                merged[key] = child
                filled.append((*path, key))
        # A list or namedtuple that had become a dict, because it lacked a member, is whole again.
        if len(ours) < len(merged) and ours.kind == Kind() and merged.keys() == theirs.keys():
            return Node(theirs.kind, {key: merged[key] for key in theirs})
        return Node(ours.kind, merged)
    if any(isinstance(a, Node) and a and b is not None for a, b in [(ours, theirs), (theirs, ours)]):
        raise Error(
            f"{quote_path(path)} is a container in one checkpoint and a leaf in the other", remedy="Drop the source's."
        )
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.shape != theirs.shape:
        note(f"merge kept {quote_path(path)} as {ours}, though the other has {theirs}. To take that, drop it first.")
    return ours


def _text(path: Path) -> Path:
    """The same for a key 0 and a key "0", which formats do not agree on."""
    return tuple(map(str, path))


def _name(other: Checkpoint) -> str:
    return str(other.metadata.source or "the other checkpoint")

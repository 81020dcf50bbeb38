"""Checkpoints inside checkpoints: bytes values that some format opens, and putting their trees in place.

A value that is too large for memory comes from its reader as a 0-d tensor of raw bytes, and stays in its file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from heapq import nlargest

from ..._io.compression import Inflation
from ..._io.in_memory import as_file
from ..._io.location import Location
from ..._ir.checkpoint import Checkpoint
from ..._ir.data import Data
from ..._ir.errors import Bug, Error
from ..._ir.limits import check_limit, limit
from ..._ir.notes import Notes, argument, collecting, note
from ..._ir.paths import Path, quote_path
from ..._ir.tensor import Tensor
from ..._ir.text import some
from ..._ir.tree import Leaf

#: Gives the checkpoint in a file, or None if no format knows it.
Opener = Callable[[Location], Checkpoint | None]
_Value = bytes | Tensor

_SMALLEST = 20  # bytes that a name, a dtype, a shape and an element take in any format
_LOOKED_AT = 1000  # values, for a mere message


@dataclass
class _Inner:
    checkpoint: Checkpoint
    notes: Notes  # that opening it made


class Nesting:
    """Opens the bytes values among some leaves. Equal values are opened once, so their tensors are tied."""

    def __init__(self, leaves: Mapping[Path, Leaf], opener: Opener) -> None:
        self._values, self._opener = _candidates(leaves), opener
        self._known: dict[_Value, _Inner | Error | None] = {}
        self._inflation = Inflation(sum(map(_size, set(self._values.values()))))
        self._growth = 0  # of the bytes in memory, beyond the values' own

    def branches(self) -> dict[Path, Checkpoint]:
        """The checkpoint in each value that is one, with those inside it opened too."""
        return self._branches(self._values, 0)

    def formats(self) -> dict[Path, str]:
        """The format of each value that is a checkpoint, for a message. It never fails, and may miss some."""
        largest = set(nlargest(_LOOKED_AT, self._values, key=lambda path: _size(self._values[path])))
        found = {}
        with suppress(Error):
            for path, value in self._values.items():
                if path in largest and isinstance(inner := self._inner(value, len(path)), _Inner):
                    found[path] = str(inner.checkpoint.metadata.format)
        return found

    def _branches(self, values: dict[Path, _Value], depth: int) -> dict[Path, Checkpoint]:
        branches, failures = {}, defaultdict(list)
        for path, value in values.items():
            inner = self._inner(value, depth + max(len(path), 1))
            if type(value) is Tensor and not isinstance(inner, _Inner):
                if inner is not None:
                    raise inner.within(f"in the bytes at {quote_path(path)}")
                check_limit("header", value.nbytes, f"bytes at {quote_path(path)}, which are no checkpoint")
            elif isinstance(inner, Error):
                failures[reason(inner)].append(quote_path(path))
            elif inner is not None:
                branches[path] = inner.checkpoint
                for text, is_loss in inner.notes.is_loss.items():
                    note(f"In the bytes at {quote_path(path)}: {text}", loss=is_loss)
        for why, paths in failures.items():
            note(f"The bytes at {some(paths)} stay bytes, since they do not open: {why}")
        return branches

    def _inner(self, value: _Value, depth: int) -> _Inner | Error | None:
        if value not in self._known:
            self._known[value] = self._open(value, depth)
        return self._known[value]

    def _open(self, value: _Value, depth: int) -> _Inner | Error | None:
        with collecting() as notes:
            try:
                content = value.data if isinstance(value, Tensor) else Data.of(value)
                ckpt = self._opener(as_file(content, self._inflation))
            except Bug:
                raise
            except Error as error:  # any bytes may happen to start as a format's do
                self._inflation.check()
                return error
            if ckpt is None:
                return None
            check_limit("depth", depth, "levels of nesting")
            values = _candidates(ckpt)
            self._growth += max(_in_memory(values.values()) - _size(value), 0)
            check_limit("header", self._growth, "bytes that were compressed inside other bytes")
            ckpt = grafted(ckpt, self._branches(values, depth))
        # A pickled function or configuration is of more use as its bytes, which can be written back.
        return _Inner(ckpt, notes) if ckpt.tensors else None


def advice(formats: Mapping[Path, str]) -> str:
    """A sentence on the values that are checkpoints, and how to open them."""
    values = some(f"{quote_path(path)} ({format})" for path, format in formats.items())
    what = "are checkpoints. {} opens them" if len(formats) > 1 else "are a checkpoint. {} opens it"
    return f"The bytes at {values} {what.format(argument('src_format', 'nested=true'))}."


def grafted(ckpt: Checkpoint, branches: Mapping[Path, Checkpoint]) -> Checkpoint:
    """`ckpt` with a tree in place of each of some leaves, in one pass. It is a piece if any of them is."""
    if not branches:
        return ckpt
    leaves: dict[Path, Leaf] = {}
    kinds = dict(ckpt.kinds)
    for path, leaf in ckpt.items():
        if path not in branches:
            leaves[path] = leaf
            continue
        inner_leaves, inner_kinds = branches[path].folded()
        check_limit("leaves", len(leaves) + len(inner_leaves), "leaves")
        leaves.update({(*path, *inner): each for inner, each in inner_leaves.items()})
        kinds.update({(*path, *inner): kind for inner, kind in inner_kinds.items()})
    attributes, partial, left_out = dict(ckpt.metadata.attributes), ckpt.metadata.partial, []
    for path, branch in branches.items():
        own = branch.metadata
        attributes = {**own.attributes, **attributes}
        if own.properties or own.companions or not own.attributes.items() <= attributes.items():
            left_out.append(quote_path(path))
        if partial is None and own.partial is not None:
            partial = f"At {quote_path(path)}: {own.partial}"
    if left_out:
        note(f"The metadata and the sidecar files of {some(left_out)} were left out.", loss=True)
    whole = Checkpoint(leaves, kinds=kinds, metadata=ckpt.metadata)
    return whole.with_metadata(attributes=attributes, partial=partial)


def _size(value: _Value) -> int:
    return value.nbytes if isinstance(value, Tensor) else len(value)


def _in_memory(values: Iterable[_Value]) -> int:
    return sum(len(value) for value in set(values) if type(value) is bytes)


def _candidates(leaves: Mapping[Path, Leaf]) -> dict[Path, _Value]:
    tensors = leaves.tensors if isinstance(leaves, Checkpoint) else {}
    found: dict[Path, _Value] = {path: tensor for path, tensor in tensors.items() if _stands_for_bytes(tensor)}
    if bytes in map(type, leaves.values()):  # otherwise a long history of numbers stays folded
        found |= {path: leaf for path, leaf in leaves.items() if type(leaf) is bytes and len(leaf) >= _SMALLEST}
    return found


def _stands_for_bytes(tensor: Tensor) -> bool:
    return not tensor.shape and tensor.dtype.startswith("void") and tensor.nbytes > limit("header")


def reason(error: Error) -> str:
    """Why a part does not open, without its place and without the advice to download it again."""
    remedy = "" if error.remedy in (None, error.default_remedy) else f" {error.remedy}"
    return f"{error.cause.removesuffix('.')}.{remedy}"

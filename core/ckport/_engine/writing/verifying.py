"""Holding what a reader finds in a result's files against what its writer was given."""

from collections.abc import Callable
from functools import cache

from ..._contract.formats import Holds
from ..._contract.stores import Store
from ..._io.output import Checksums
from ..._io.scheduler import Scheduler
from ..._io.storage import OpenFile
from ..._ir.checkpoint import Checkpoint, naming_tensors
from ..._ir.data import Range
from ..._ir.errors import Error
from ..._ir.paths import Path, quote_path, untyped
from ..._ir.tensor import Tensor
from ..._ir.tree import Empty, Leaf, describe
from ..comparing.folded import without_equal_values


def verify(written: Checkpoint, found: Checkpoint, holds: Holds, checksums: Checksums) -> None:
    """Raise `Error` unless the paths, values, dtypes, shapes and the CRC-32 of every tensor are the same.

    A tensor is not read if the reader finds it just where it was written, in a file that its store vouches for.
    """
    pairs = _paired_tensors(written, found, holds)
    if checksums.uploaded:
        vouches = cache(lambda store, path: store.vouches_for(path))
        for path in [path for path, pair in pairs.items() if _is_vouched_for(*pair, checksums, vouches)]:
            checksums.advance(pairs.pop(path)[0].nbytes)
    with naming_tensors(found), naming_tensors(written):
        checksums.measure(dict.fromkeys(other for _, other in pairs.values()))
        for path, (tensor, other) in pairs.items():
            if checksums[tensor] != checksums[other]:
                raise _mismatch(f"{quote_path(path)} has different bytes")


def _is_vouched_for(tensor: Tensor, found: Tensor, checksums: Checksums, vouches: Callable[[Store, str], bool]) -> bool:
    data = found.data
    if type(data) is not Range or not isinstance(file := data.file, OpenFile):
        return False
    return checksums.uploaded.get((file.store, file.path, data.offset)) is tensor and vouches(file.store, file.path)


def is_same(written: Checkpoint, found: Checkpoint, holds: Holds, memory: int) -> bool:
    """Whether files that someone else may have written hold the result. A checksum is enough only against accidents."""
    from ..comparing.diffing import scan

    pairs = _paired_tensors(written, found, holds)
    with Scheduler(memory=memory) as scheduler:
        differing = scan(pairs.values(), None, scheduler)
    return not differing and written.metadata.attributes.items() <= found.metadata.attributes.items()


def _paired_tensors(written: Checkpoint, found: Checkpoint, holds: Holds) -> dict[Path, tuple[Tensor, Tensor]]:
    """Raises `Error` if the two differ in anything but the tensors' bytes."""
    written, found, _ = without_equal_values(written, found, untyped=False)
    wanted, got = dict(written.items()), dict(found.items())
    if wanted.keys() != got.keys():
        wanted, got = by_stored_name(written, holds), by_stored_name(found, holds)
    if wanted.keys() != got.keys():
        for path in (path for path in wanted if path not in got):
            raise _mismatch(f"{quote_path(path)} is missing")
        raise _mismatch(f"{quote_path(next(path for path in got if path not in wanted))} was not written")
    pairs = {}
    for path, leaf in wanted.items():
        other = got[path]
        if type(leaf) is Tensor and type(other) is Tensor and leaf.dtype == other.dtype and leaf.shape == other.shape:
            pairs[path] = leaf, other
        elif describe(leaf) != describe(other):
            raise _mismatch(f"{quote_path(path)} is {describe(other)[:80]}, not {describe(leaf)[:80]}")
    if written.metadata.record != found.metadata.record:
        raise _mismatch("metadata.record is not what the writer was given")
    return pairs


def by_stored_name(ckpt: Checkpoint, holds: Holds) -> dict[Path, Leaf]:
    """The leaves by as much of their paths as a format keeps."""
    if not holds.names:
        return {(position,): tensor for position, tensor in enumerate(ckpt.tensors.values())}
    if holds.sep is not None:
        return {
            (holds.sep.join(untyped(path)),): leaf for path, leaf in ckpt.items() if path or type(leaf) is not Empty
        }
    return dict(ckpt.items()) if holds.int_keys else {untyped(path): leaf for path, leaf in ckpt.items()}


def _mismatch(what: str) -> Error:
    remedy = "The format's writer and reader disagree, or the disk is faulty."
    return Error(f"when the result is read back, {what}", remedy=remedy)

"""Holding what a reader finds in the staged files against what the writer was given."""

from .._errors import Error
from .._ir.checkpoint import Checkpoint, naming_tensors
from .._ir.paths import Path, quote_path
from .._ir.tensor import Tensor
from .._ir.tree import Empty, Leaf
from .._plugins.contract import Holds
from .._storage.output import Checksums


def describe(leaf: Leaf) -> str:
    """Text that is equal for equal plain values, and for tensors of equal dtype and shape."""
    if type(leaf) is Empty:
        return "an empty container"
    return (
        str(leaf) if type(leaf) is Tensor else hex(leaf) if type(leaf) is int and leaf.bit_length() > 64 else repr(leaf)
    )


def verify(written: Checkpoint, found: Checkpoint, holds: Holds, checksums: Checksums) -> None:
    """Raise `Error` unless the paths, values, dtypes, shapes and the CRC-32 of every tensor are the same."""

    def by_name(ckpt: Checkpoint) -> dict[Path, Leaf]:
        if holds.sep is not None:
            return {(holds.sep.join(map(str, path)),): leaf for path, leaf in ckpt.items() if path or leaf != Empty()}
        return dict(ckpt.items()) if holds.int_keys else {tuple(map(str, path)): leaf for path, leaf in ckpt.items()}

    wanted, got = dict(written.items()), dict(found.items())
    if wanted.keys() != got.keys():
        wanted, got = by_name(written), by_name(found)
    if wanted.keys() != got.keys():
        for path in (path for path in wanted if path not in got):
            raise _mismatch(f"{quote_path(path)} is missing")
        raise _mismatch(f"{quote_path(next(path for path in got if path not in wanted))} was not written")
    pairs = []
    for path, leaf in wanted.items():
        other = got[path]
        if type(leaf) is Tensor and type(other) is Tensor and leaf.dtype == other.dtype and leaf.shape == other.shape:
            pairs.append((path, leaf, other))
        elif describe(leaf) != describe(other):
            raise _mismatch(f"{quote_path(path)} is {describe(other)[:80]}, not {describe(leaf)[:80]}")
    if written.metadata.record != found.metadata.record:
        raise _mismatch("metadata.record is not what the writer was given")
    with naming_tensors(found), naming_tensors(written):
        for tensor in dict.fromkeys(other for _, _, other in pairs):
            checksums.start(tensor)
        for path, tensor, other in pairs:
            if checksums[tensor] != checksums[other]:
                raise _mismatch(f"{quote_path(path)} has other bytes")


def _mismatch(what: str) -> Error:
    return Error(
        f"when the result is read back, {what}. The format's writer and reader disagree, or the disk is faulty."
    )

"""Pickles, which are never run. The codec is public: other formats may build on it."""

import re
from functools import partial
from typing import Literal

from ckport import Checkpoint, Context, Data, Error, Format, Holds, Location, Output, Registry

from ..common.trailing_bytes import note_tail
from . import joblib
from .machine import CutShort, Machine
from .objects import attributes, bytes_of, entries, members
from .records import Global, Record, Unpickled, is_count, malformed, plain, sizes_of
from .tree import DEFAULTS, Names, Options, to_checkpoint, to_tree
from .writer import Pickler, holds_dtype, registered_only

__all__ = [
    "DEFAULTS",
    "Global",
    "Machine",
    "Names",
    "Options",
    "Pickle",
    "Pickler",
    "Protocol",
    "Record",
    "Unpickled",
    "attributes",
    "bytes_of",
    "entries",
    "is_count",
    "load_pickle",
    "malformed",
    "members",
    "plain",
    "read_pickle",
    "registered_only",
    "sizes_of",
    "to_checkpoint",
    "to_tree",
    "write_pickle",
]

Protocol = Literal[2, 3, 4]
# Protocols 0 and 1 have no magic number, but a checkpoint starts with a container or a class.
_OLD_START = re.compile(rb"\([dlt]p\d|\(+[\](}cIFSVKNUXi]|[}\]][qr(]|c[\w.]+\r?\n[\w.]+\r?\n")
_TORCH_STREAM = re.compile(rb"\x80.(\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", re.DOTALL)


def read_pickle(data: Data, registry: Registry, *, file: Location | None = None) -> Checkpoint:
    """The tree of the pickle in `data`. Any bytes after it are a loss. A larger `file` may hold more values."""
    found = load_pickle(data, file=file)
    note_tail(found.tail, found.what)
    return to_tree(found, registry)


def load_pickle(data: Data, *, file: Location | None = None) -> Unpickled:
    """What the first pickle in `data` makes."""
    return Machine(data, file=file, after_build=partial(joblib.find_array, file=file)).load()


def write_pickle(ckpt: Checkpoint, out: Output, registry: Registry, protocol: Protocol = 4) -> None:
    """Write the tree with NumPy arrays for its tensors, naming no class that is not registered."""
    Pickler(out, protocol).dump(registered_only(ckpt, registry), ckpt.metadata.record)


class Pickle(Format):
    """A pickle of any protocol, from Python 2 or 3 or joblib, plain or compressed. Nothing in it is ever run.

    A class that is not registered as plain data opens as its fields, and is written as a plain container.
    names=model takes a library's wrappers off variables and modules, such as those of Flax NNX.
    The result loads under NumPy 1 and 2; protocol=2 also serves Python 2.

    Example: ckport convert state.pkl.gz state.safetensors
    """

    holds = Holds(
        dtypes=holds_dtype,
        sep=None,
        kind=lambda kind: kind,  # `prepare` has already dealt with foreign classes
        int_keys=True,
        bare_root=True,
        values=lambda value: True,
        ties=True,
        record=True,
    )

    def sniff(self, source: Location) -> bool:
        head = source.head
        if joblib.OLD_COMPRESSED.match(head):
            return True
        if not (head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05") and not _OLD_START.match(head):
            return False
        try:
            Machine(Data.of(head), persistent=lambda identifier: None, after_build=joblib.find_array).load()
        except Error as error:
            return isinstance(error, CutShort) or head[1:3] in (b"\x04\x95", b"\x05\x95")
        return not _TORCH_STREAM.match(head)

    def read(self, source: Location, context: Context, *, names: Names = "file", nested: bool = False) -> Checkpoint:
        data = joblib.decompress_old(source.data()) if joblib.OLD_COMPRESSED.match(source.head) else source.data()
        return to_checkpoint(load_pickle(data, file=source), context.registry, Options(names, nested))

    def prepare(self, ckpt: Checkpoint, target: Location, context: Context) -> Checkpoint:
        return registered_only(ckpt, context.registry)

    def write(self, ckpt: Checkpoint, target: Location, *, protocol: Protocol = 4) -> None:
        ending = target.name.lower().rpartition(".")[2]
        with target.create(compress=ending if ending in ("gz", "bz2", "xz", "zst") else None) as out:
            Pickler(out, protocol).dump(ckpt, ckpt.metadata.record)

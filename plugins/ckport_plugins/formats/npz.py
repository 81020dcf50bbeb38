"""NumPy's .npz: a zip archive of .npy files, whose names are paths joined by `/`.

np.load shows every member as a key, so the structure record lies unlisted before the zip directory, and the
archive's comment gives its length and checksum.
"""

import re
from functools import partial
from typing import Any

from zlib_ng.zlib_ng import crc32

from ckport import Checkpoint, Context, Damaged, Data, Format, Holds, Location, Metadata, Node, Path, check_limit, note

from ..zip_reader import Archive, first_name
from .common.json_file import decode_text
from .common.nesting import tree_of
from .common.trailing_bytes import with_tail
from .common.zip_writer import ArchiveWriter
from .npy import MAGIC, Header, Npy, holds_dtype, npy_header

_COMMENT = re.compile(rb"ckport (\d{1,12}) ([0-9a-f]{8})")


class Npz(Format):
    """NumPy's archives, plain or compressed. Names are split at "/"; a pickled member opens as its tree.

    void=DTYPE names the type of arrays that NumPy saved as raw bytes, as it does bfloat16.

    Example: ckport convert model.npz model.safetensors --from 'npz void=bfloat16'
    """

    holds = Holds(dtypes=holds_dtype, sep="/", splits=True, record=True)

    def sniff(self, source: Location) -> bool:
        if first_name(source.head).endswith(".npy"):
            return True
        if ".npz" not in source.name.lower():
            return False
        names = Archive(source.data()).members
        return not names or any(name.endswith(".npy") for name in names)

    def read(self, source: Location, context: Context, *, void: str | None = None) -> Checkpoint:
        if source.head.startswith(MAGIC):  # np.load does not go by the name either
            return Npy().read(source, context, void=void)
        data = source.data()
        archive = Archive(data)
        values: dict[str, Any] = {}
        for name in archive.files():
            if (key := name.removesuffix(".npy")) in values:
                raise Damaged(f"two of its members would be '{key}'")
            values[key] = _member(archive, name, context, void, source)
        ckpt = _nested(values, Metadata(record=_record(archive, data)))
        return with_tail(ckpt, data, archive.tail, "the first zip archive")

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        with target.create() as out:
            archive = ArchiveWriter(out)
            for (name,), tensor in ckpt.tensors.items():
                archive.add(f"{name}.npy", npy_header(tensor.dtype, tensor.shape), tensor)
            record = (ckpt.metadata.record or "").encode()
            if not ckpt.tensors:  # np.load wants the file to start as a zip archive does
                out.write(b"PK\x03\x04" + bytes(22) + b"\x04\0\0\0.npy")
            out.write(record)
            archive.finish(b"ckport %d %08x" % (len(record), crc32(record)) if record else b"")


def _member(archive: Archive, name: str, context: Context, void: str | None, file: Location) -> Any:
    start = archive.peek(name, 128)
    if not start.startswith(MAGIC):
        check_limit("header", archive.members[name].size, f"bytes in '{name}', which is not an array")
        return archive.open(name).read()  # as np.load gives it
    header = Header.read(start, partial(archive.peek, name))
    content = archive.rest(name, header.text)
    return header.value(content if header.element else Data.spool(content.chunks()), context.registry, void, file)


def _nested(values: dict[str, Any], metadata: Metadata) -> Checkpoint:
    paths = _paths(list(values))
    if not any(type(value) is Node for value in values.values()):
        return Checkpoint(dict(zip(paths, values.values(), strict=True)), metadata=metadata)
    return Checkpoint.from_tree(tree_of(zip(paths, values.values(), strict=True)), metadata=metadata)


def _paths(names: list[str]) -> list[Path]:
    """Each name split at "/", except where it would lie beneath another name, which is a leaf."""
    taken = set(names)
    check_limit("depth", max((name.count("/") for name in names), default=0), "levels of nesting")

    def beneath_a_leaf(name: str) -> bool:
        while "/" in name:
            if (name := name.rpartition("/")[0]) in taken:
                return True
        return False

    return [(name,) if beneath_a_leaf(name) else tuple(name.split("/")) for name in names]


def _record(archive: Archive, data: Data) -> str | None:
    if (match := _COMMENT.fullmatch(archive.comment)) is None:
        return None
    check_limit("header", int(match[1]), "bytes of structure record")
    text = data.read(max(archive.directory_offset - int(match[1]), 0), archive.directory_offset)
    if crc32(text) != int(match[2], 16):
        note("The structure record was ignored: the archive has been changed since.", loss=True)
        return None
    return decode_text(text, "its structure record")

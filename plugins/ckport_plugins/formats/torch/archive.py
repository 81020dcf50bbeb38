"""torch's zip format: `ROOT/data.pkl` names storages by key, and each is the member `ROOT/data/KEY`."""

import io
from functools import cache
from typing import Any, cast

from ckport import Checkpoint, Damaged, Data, Error, Output, Registry, Tensor, check_limit, dtypes, note

from ..pickle import Machine, Pickler, Record, plain, to_checkpoint
from ..zip import Archive, ArchiveWriter
from .modules import script_state_dict
from .tensors import STORAGES, Storage

_RECORD = "ckport.json"  # torch reads only the members that it asks for


def root_of(archive: Archive) -> str | None:
    """The one directory that holds everything. It is "archive" or the stem that the file was saved under."""
    roots = [name.removesuffix("data.pkl") for name in archive.members if name.partition("/")[2] == "data.pkl"]
    return roots[0] if len(roots) == 1 else None


def read_archive(data: Data, registry: Registry, constants: bool = False) -> Checkpoint:
    archive = Archive(data)
    root = root_of(archive)
    if root is None:
        raise Damaged("it is a zip archive with no data.pkl")

    @cache
    def text(name: str) -> str | None:
        if root + name not in archive.members:
            return None
        member = archive.open(root + name)
        check_limit("header", member.size, f"bytes in {name}")
        return member.read().decode()

    def load(stem: str) -> Any:
        storages: dict[str, Storage] = {}

        def persistent(identifier: Any) -> Storage:
            _, kind, key, _, count = identifier[:5]
            if not isinstance(key := plain(key), str):
                raise TypeError("a storage's key must be text")
            if key not in storages:
                storage = storages[key] = Storage.named(kind, count)
                name = f"{root}{stem}/{key}"
                # torch 1.4 calls the directory "tensors".
                storage.data = archive.open(name if name in archive.members or not old else f"{root}tensors/{key}")
                storage.big_endian = big_endian
            return storages[key]

        return Machine(Data.spool(archive.open(f"{root}{stem}.pkl").chunks()), persistent).load()

    big_endian, old = text("byteorder") == "big", f"{root}tensors/0" in archive.members or text("version") == "1\n"
    tree = load("data")
    if f"{root}constants.pkl" in archive.members and type(tree) is Record:
        tree = script_state_dict(tree, lambda file: text(f"code/{file.replace('.', '/')}.py") or "")
        if found := load("constants"):
            if constants:
                tree.update({f"CONSTANTS.c{index}": value for index, value in enumerate(found)})
            else:
                note("The script's constants were left out. Pass --from 'torch constants=true' for them.", loss=True)
    return to_checkpoint(tree, registry, text(_RECORD))


class _Pickler(Pickler):
    """Protocol 2, which is all that `weights_only` reads. Each tensor gets a storage of its own."""

    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(cast(Output, buffer), protocol=2)
        self.storages: list[Tensor] = []

    def tensor(self, tensor: Tensor) -> None:
        name, value, typed = self.name, self.value, tensor.dtype in STORAGES
        strides, step = [], 1
        for size in reversed(tensor.shape):
            strides.append(step)
            step *= max(size, 1)
        count = tensor.nbytes // dtypes.itemsize(tensor.dtype) if typed else tensor.nbytes
        parts = [
            name("torch._utils._rebuild_tensor_v2" if typed else "torch._utils._rebuild_tensor_v3"),
            b"((" + value("storage"),
            name(f"torch.{STORAGES[tensor.dtype]}Storage" if typed else "torch.storage.UntypedStorage"),
            value(str(len(self.storages))) + value("cpu") + value(count) + b"tQK\x00",
            value(tensor.shape) + value(tuple(strides[::-1])) + b"\x89",
            name("collections.OrderedDict") + b")R",
            b"tR" if typed else name(f"torch.{tensor.dtype}") + b"tR",
        ]
        self.write(b"".join(parts))
        self.storages.append(tensor)

    def member(self, value: Any) -> None:
        self.tensor(value) if type(value) is Tensor else super().member(value)


def write_archive(ckpt: Checkpoint, out: Output) -> None:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(ckpt)
    if buffer.tell() >= 1 << 32:
        raise Error("its plain values are too large for torch.")
    # Aligned and stored, for mmap. With a `.format_version`, torch may assume its own headers and misread ours.
    archive = ArchiveWriter(out, align=64)
    archive.add("archive/data.pkl", buffer.getvalue())
    archive.add("archive/byteorder", b"little")
    for key, tensor in enumerate(pickler.storages):
        archive.add(f"archive/data/{key}", b"", tensor)
    if ckpt.metadata.record is not None:
        archive.add(f"archive/{_RECORD}", ckpt.metadata.record.encode())
    archive.add("archive/version", b"3\n")
    archive.finish()

"""torch's zip format: `ROOT/data.pkl` names storages by key, and each is the member `ROOT/data/KEY`."""

import io
import re
from typing import Any, cast

from ckport import (
    Checkpoint,
    Damaged,
    Data,
    Error,
    Location,
    Output,
    Registry,
    Tensor,
    argument,
    check_limit,
    dtypes,
    note,
)
from ckport.text import some

from ..json_file import decode_text
from ..leftovers import with_tail
from ..pickle import Machine, Pickler, Record, Unpickled, plain, to_checkpoint
from ..zip import Archive, ArchiveWriter
from .modules import script_state_dict
from .storages import STORAGES, Storage

_RECORD = "ckport.json"  # torch reads only the members that it asks for
#: Facts about the archive, and a script's code, with the example that it was traced on.
_NOT_DATA = re.compile(
    r"version|\.format_version|\.storage_alignment|\.data/(version|serialization_id)|extra/(producer|mobile)_info\.json"
    r"|code/.*|(bytecode|traced_inputs)(\.pkl|/.*)|(mobile_debug_handles|callstack_debug_map)\.pkl"
)


def root_of(archive: Archive) -> str | None:
    """The one directory that holds everything. It is "archive" or the stem that the file was saved under."""
    roots = [name.removesuffix("data.pkl") for name in archive.members if name.partition("/")[2] == "data.pkl"]
    return roots[0] if len(roots) == 1 else None


def read_archive(data: Data, registry: Registry, constants: bool, file: Location | None) -> Checkpoint:
    archive = Archive(data)
    if (root := root_of(archive)) is None:
        raise Damaged("it is a zip archive with no data.pkl")
    reader = _Reader(archive, root, file)
    saved = reader.load("data")
    if reader.has("constants.pkl") and type(saved.root) is Record:
        saved.root = script_state_dict(saved.root, reader.source_code)
        saved.root.update(_constants(reader.load("constants").root, constants))
    saved.structure = reader.text(_RECORD)
    ckpt = to_checkpoint(saved, registry)
    if unread := reader.unread():
        note(f"Members of the archive that its pickle does not refer to were left out: {some(unread, 5)}.", loss=True)
    return with_tail(ckpt, data, archive.tail, "the first zip archive")


def _constants(values: Any, wanted: bool) -> dict[str, Any]:
    if type(values) not in (tuple, list):
        raise Damaged("its constants.pkl holds no sequence")
    if values and not wanted:
        asking = argument("src_format", "torch constants=true")
        note(f"The script's constants were left out. Pass {asking} for them.", loss=True)
    return {f"CONSTANTS.c{index}": value for index, value in enumerate(values) if wanted}


class _Reader:
    """An archive's members by their names under its root. It remembers which were asked for."""

    def __init__(self, archive: Archive, root: str, file: Location | None) -> None:
        self._archive, self._root, self._file = archive, root, file
        self._opened: set[str] = set()
        self._texts: dict[str, str] = {}
        self._big_endian = self.text("byteorder") == "big"
        self._is_old = self.has("tensors/0") or self.text("version") == "1\n"

    def has(self, name: str) -> bool:
        return self._root + name in self._archive.members

    def text(self, name: str) -> str | None:
        if name not in self._texts and self.has(name):
            member = self._open(name)
            check_limit("header", member.size, f"bytes in {name}")
            self._texts[name] = decode_text(member.read(), f"its member '{name}'")
        return self._texts.get(name)

    def source_code(self, module: str) -> str:
        return self.text(f"code/{module.replace('.', '/')}.py") or ""

    def load(self, stem: str) -> Unpickled:
        """The pickle `STEM.pkl`, whose storages are in the directory `STEM`."""
        storages: dict[str, Storage] = {}

        def persistent(identifier: Any) -> Storage:
            match identifier:
                case (_, kind, key, _, count, *_) if type(key := plain(key)) is str:
                    if key not in storages:
                        storages[key] = self._storage(Storage.named(kind, count), stem, key)
                    return storages[key]
            raise Damaged("its pickle has a malformed reference to a storage")

        return Machine(Data.spool(self._open(f"{stem}.pkl").chunks()), persistent, file=self._file).load()

    def unread(self) -> list[str]:
        """The members that hold data of some kind, and that nothing has asked for."""
        names = [name for name in self._archive.files() if name not in self._opened]
        others = [name for name in names if not _NOT_DATA.fullmatch(name.removeprefix(self._root))]
        return [name for name in others if self._archive.open(name).size]  # opening shows up a damaged name

    def _storage(self, storage: Storage, stem: str, key: str) -> Storage:
        directory = "tensors" if self._is_old and not self.has(f"{stem}/{key}") else stem  # as torch 1.4 calls it
        storage.data, storage.big_endian = self._open(f"{directory}/{key}"), self._big_endian
        return storage

    def _open(self, name: str) -> Data:
        self._opened.add(self._root + name)
        return self._archive.open(self._root + name)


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

"""Writes torch's zip format, as `torch.load` takes it with `weights_only` and with `mmap`."""

import io
from typing import Any, cast

from ckport import Checkpoint, Error, Output, Tensor, dtypes

from ...packed_floats import FLOAT4, TORCH_FLOAT4, packed, refuse_odd
from ..common.zip_writer import ArchiveWriter
from ..pickle import Pickler
from .saved import RECORD
from .storages import STORAGES


class _Pickler(Pickler):
    """Protocol 2, which is all that `weights_only` reads. Each tensor gets a storage of its own."""

    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(cast(Output, buffer), protocol=2)
        self.storages: list[Tensor] = []

    def tensor(self, tensor: Tensor) -> None:
        dtype = tensor.dtype
        if dtype == FLOAT4:
            dtype, tensor = TORCH_FLOAT4, packed(tensor)
        name, value, typed = self.name, self.value, dtype in STORAGES
        strides, step = [], 1
        for size in reversed(tensor.shape):
            strides.append(step)
            step *= max(size, 1)
        count = tensor.nbytes // dtypes.itemsize(tensor.dtype) if typed else tensor.nbytes
        parts = [
            name("torch._utils._rebuild_tensor_v2" if typed else "torch._utils._rebuild_tensor_v3"),
            b"((" + value("storage"),
            name(f"torch.{STORAGES[dtype]}Storage" if typed else "torch.storage.UntypedStorage"),
            value(str(len(self.storages))) + value("cpu") + value(count) + b"tQK\x00",
            value(tensor.shape) + value(tuple(strides[::-1])) + b"\x89",
            name("collections.OrderedDict") + b")R",
            b"tR" if typed else name(f"torch.{dtype}") + b"tR",
        ]
        self.write(b"".join(parts))
        self.storages.append(tensor)

    def member(self, value: Any) -> None:
        if type(value) is Tensor:
            self.tensor(value)
        else:
            super().member(value)


def write_archive(ckpt: Checkpoint, out: Output) -> None:
    refuse_odd(ckpt)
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
        archive.add(f"archive/{RECORD}", ckpt.metadata.record.encode())
    archive.add("archive/version", b"3\n")
    archive.finish()

"""What `torch.save` has written since torch 1.0."""

import re

from ckport import Checkpoint, Context, Data, Holds, Kind, Location, Registry, dtypes

from ..hub import BIN, Hub
from ..pickle import to_checkpoint
from ..zip import Archive, first_name
from .archive import read_archive, root_of, write_archive
from .storages import STORAGES
from .stream import MAGIC, load_stream

__all__ = ["Torch", "read_torch", "write_torch"]

# Of ml_dtypes' float8 variants, torch has e5m2 and those whose name ends in a word on infinities, as in "fnuz".
_FLOAT8 = {name for name in dtypes.EXTENDED if re.fullmatch(r"float8_(e5m2|e\dm\dfn\w*)", name)}
_DTYPES = {*STORAGES, "uint16", "uint32", "uint64", "complex32", *_FLOAT8}


def _kind(kind: Kind) -> Kind:
    """The containers that `weights_only` allows."""
    if kind.base == "dict" and kind.name in ("collections.OrderedDict", "collections.Counter"):
        return kind
    return Kind(kind.base if kind.is_sequence else "dict")


def read_torch(data: Data, registry: Registry, constants: bool = False, *, file: Location | None = None) -> Checkpoint:
    if data.read(0, min(data.size, 2)) == b"PK":
        return read_archive(data, registry, constants, file)
    return to_checkpoint(load_stream(data, file), registry)


def write_torch(ckpt: Checkpoint, target: Location, instead_of: Location | None = None) -> None:
    with target.create(instead_of=instead_of) as out:
        write_archive(ckpt, out)


class Torch(Hub):
    """torch.save's zip and older stream, TorchScript, and Hugging Face directories. Devices do not matter.

    A whole module opens as its state_dict(); constants=true adds a script's constants. Sparse and quantized tensors
    open as their components. The result loads with weights_only=True. shard=SIZE writes shards and an index.

    Example: ckport convert epoch=1-step=4.ckpt model.safetensors -t 'subtree state_dict'
    """

    suffix = BIN
    holds = Holds(
        dtypes=_DTYPES,
        sep=None,
        kind=_kind,
        classes=True,
        int_keys=True,
        bare_root=True,
        values=lambda value: type(value) is not int or value.bit_length() < 2040,
        ties=True,
        record=True,
        directory=True,
    )

    def sniff(self, source: Location) -> bool:
        if name := first_name(source.head):
            is_usual = name.partition("/")[2] in ("data.pkl", "version")
            return is_usual or (not name.endswith(".npy") and root_of(Archive(source.data())) is not None)
        return bool(MAGIC.match(source.head)) or self.claims(source)

    def read(self, source: Location, context: Context, *, constants: bool = False) -> Checkpoint:
        return self.read_with(
            source, {BIN: lambda file: read_torch(file.data(), context.registry, constants, file=file)}
        )

    def read_file(self, file: Location, context: Context) -> Checkpoint:
        return read_torch(file.data(), context.registry, file=file)

    def write_file(self, ckpt: Checkpoint, file: Location, instead_of: Location | None) -> None:
        write_torch(ckpt, file, instead_of)

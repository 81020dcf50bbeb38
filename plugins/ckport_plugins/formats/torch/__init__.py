"""What torch saves: `torch.save` of every version, TorchScript, `torch.package` and `torch.export`."""

import re

from ckport import Checkpoint, Context, Data, Holds, Kind, Location, Registry, dtypes

from ...packed_floats import FLOAT4
from ...zip_reader import Archive, first_name
from ..common.trailing_bytes import with_tail
from ..hub import BIN, Hub
from ..pickle import DEFAULTS, Names, Options, to_checkpoint
from .archive import layout_of, load_archive, load_unzipped, unzipped_layout
from .storages import STORAGES
from .stream import MAGIC, load_stream
from .tar import is_torch_tar, load_tar, may_be_tar
from .writer import write_archive

__all__ = ["Torch", "read_torch", "write_torch"]

# Of ml_dtypes' float8 variants, torch has e5m2 and those whose name ends in a word on infinities, as in "fnuz".
_FLOAT8 = {name for name in dtypes.EXTENDED if re.fullmatch(r"float8_(e5m2|e\dm\dfn\w*)", name)}
_DTYPES = {*STORAGES, "uint16", "uint32", "uint64", "complex32", FLOAT4, *_FLOAT8}


def _kind(kind: Kind) -> Kind:
    """The containers that `weights_only` allows."""
    if kind.base == "dict" and kind.name in ("collections.OrderedDict", "collections.Counter"):
        return kind
    return Kind(kind.base if kind.is_sequence else "dict")


def read_torch(
    data: Data,
    registry: Registry,
    constants: bool = False,
    *,
    file: Location | None = None,
    options: Options = DEFAULTS,
) -> Checkpoint:
    head = data.read(0, min(data.size, 512))
    if head.startswith(b"PK"):
        saved, tail = load_archive(data, constants, file)
        return with_tail(to_checkpoint(saved, registry, options), data, tail, "the first zip archive")
    load = load_tar if may_be_tar(head) and not MAGIC.match(head) else load_stream
    return to_checkpoint(load(data, file), registry, options)


def write_torch(ckpt: Checkpoint, target: Location, instead_of: Location | None = None) -> None:
    with target.create(instead_of=instead_of) as out:
        write_archive(ckpt, out)


class Torch(Hub):
    """torch.save of every version, TorchScript, torch.package, .pt2, and Hugging Face directories.

    A whole module opens as its state_dict(); constants=true adds a script's or a program's constants. Sparse and
    quantized tensors open as their components. The result loads with weights_only=True. shard=SIZE writes shards.
    training_state=false leaves a Trainer's optimizer, scheduler and random state out of a directory.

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
            return is_usual or (not name.endswith(".npy") and layout_of(Archive(source.data()).members) is not None)
        if not source.head and unzipped_layout(source) is not None:
            return True
        return bool(MAGIC.match(source.head)) or is_torch_tar(source) or self.claims(source)

    def locate(self, place: Location) -> Location | None:
        if place.name == "data.pkl" and unzipped_layout(place.parent) is not None:
            return place.parent
        return super().locate(place)

    def read(
        self,
        source: Location,
        context: Context,
        *,
        constants: bool = False,
        names: Names = "file",
        nested: bool = False,
    ) -> Checkpoint:
        registry, options = context.registry, Options(names, nested)
        if not source.head and (layout := unzipped_layout(source)) is not None:
            return to_checkpoint(load_unzipped(source, layout, constants), registry, options)
        return self.read_with(
            source, {BIN: lambda file: read_torch(file.data(), registry, constants, file=file, options=options)}
        )

    def read_file(self, file: Location, context: Context) -> Checkpoint:
        return read_torch(file.data(), context.registry, file=file)

    def write_file(self, ckpt: Checkpoint, file: Location, instead_of: Location | None) -> None:
        write_torch(ckpt, file, instead_of)

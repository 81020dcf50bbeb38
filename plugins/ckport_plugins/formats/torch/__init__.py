"""What `torch.save` has written since torch 1.0."""

from ckport import Checkpoint, Context, Data, Holds, Kind, Location, Registry, Size

from ..hub import Hub
from ..pickle import to_checkpoint
from ..safetensors import HUB as SAFETENSORS
from ..zip import Archive, first_name
from .archive import read_archive, root_of, write_archive
from .stream import MAGIC, load_stream
from .tensors import STORAGES

__all__ = ["Torch", "read_torch", "write_torch"]

_HUB = Hub(".bin", ("pytorch_model", "diffusion_pytorch_model", "adapter_model"))
_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_DTYPES = {*STORAGES, "uint16", "uint32", "uint64", "complex32", *(f"float8_{variant}" for variant in _FLOAT8)}


def _kind(kind: Kind) -> Kind:
    """The containers that `weights_only` allows."""
    if kind.base == "dict" and kind.name in ("collections.OrderedDict", "collections.Counter"):
        return kind
    return Kind(kind.base if kind.is_sequence else "dict")


def read_torch(data: Data, registry: Registry, constants: bool = False) -> Checkpoint:
    if data.read(0, min(data.size, 2)) == b"PK":
        return read_archive(data, registry, constants)
    return to_checkpoint(load_stream(data), registry)


def write_torch(ckpt: Checkpoint, target: Location) -> None:
    with target.create() as out:
        write_archive(ckpt, out)


class Torch:
    """torch.save's zip and older stream, TorchScript, and Hugging Face directories. Devices do not matter.

    A whole module opens as its state_dict(); constants=true adds a script's constants. Sparse and quantized tensors
    open as their components. The result loads with weights_only=True. shard=SIZE writes shards and an index.

    Example: ckport convert epoch=1-step=4.ckpt model.safetensors -t 'subtree state_dict'
    """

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
        # Where a directory has both, from_pretrained takes the safetensors.
        return bool(MAGIC.match(source.head)) or (_HUB.claims(source) and not SAFETENSORS.claims(source))

    def locate(self, source: Location) -> Location | None:
        found = _HUB.locate(source)
        return _HUB.weights(found) if found is not None and SAFETENSORS.claims(found) else found

    def read(self, source: Location, context: Context, *, constants: bool = False) -> Checkpoint:
        return _HUB.read(source, lambda file: read_torch(file.data(), context.registry, constants))

    def write(
        self, ckpt: Checkpoint, target: Location, step: float | None = None, *, shard: Size | None = None
    ) -> Location:
        return _HUB.write(ckpt, target, shard, step is not None, write_torch)

"""safetensors: a little-endian u64, that many bytes of JSON, and then the tensors' bytes with no gaps.

The JSON maps each name to its `dtype`, `shape` and `data_offsets`. `__metadata__` holds strings, and among them the
structure record.
"""

import json
from typing import Any

from ckport import Checkpoint, Damaged, Error, Holds, Location, Metadata, Size, Tensor, check_limit, dtypes

from .hub import Hub
from .json_file import parse_json

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA, _RECORD = "__metadata__", "ckport"
# transformers refuses metadata that lacks "format". This marks one that is there only for the record's sake.
_ADDED = "ckport.added"
_LARGEST_HEADER = 100_000_000  # the library's own limit

HUB = Hub(".safetensors", ("model", "diffusion_pytorch_model", "adapter_model"))


class Safetensors:
    """A safetensors file, or a Hugging Face directory of them.

    shard=SIZE writes shards and an index. ties=once stores tied weights under one name, as save_model does.

    Example: ckport convert pytorch_model/ model/ --to 'safetensors shard=5GB'
    """

    holds = Holds(dtypes=_CODES, record=True, attributes=True, directory=True)

    def sniff(self, source: Location) -> bool:
        head = source.head
        return (head[8:9] == b"{" and head[5:8] == b"\0\0\0") or HUB.claims(source)

    def locate(self, source: Location) -> Location | None:
        return HUB.locate(source)

    def read(self, source: Location) -> Checkpoint:
        return HUB.read(source, _read_file)

    def write(
        self, ckpt: Checkpoint, target: Location, step: float | None = None, *, shard: Size | None = None
    ) -> Location:
        return HUB.write(ckpt, target, shard, step is not None, _write_file)


def _read_file(source: Location) -> Checkpoint:
    data = source.data()
    start = 8 + int.from_bytes(data.read(0, 8), "little")
    text = data.slice(8, start)
    check_limit("header", text.size, "bytes of header")
    header = parse_json(text.read(), "its header")
    attributes = header.pop(_METADATA, None) or {}
    if not all(isinstance(value, str) for value in attributes.values()):
        raise Damaged("its __metadata__ holds more than strings")
    tensors, end = {}, 0
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise Error(f"'{name}' has the dtype {entry['dtype']!r}, which ckport does not read.")
        low, high = entry["data_offsets"]
        tensors[name,] = Tensor(_DTYPES[entry["dtype"]], entry["shape"], data.slice(start + low, start + high))
    for low, high in sorted(entry["data_offsets"] for entry in header.values()):
        if low != end:
            raise Damaged("its tensors overlap or leave a gap")
        end = high
    if start + end != data.size:
        raise Damaged(f"it has {data.size - start - end:,} bytes after its last tensor")
    attributes.pop(attributes.pop(_ADDED, None), None)
    record = attributes.pop(_RECORD, None)
    return Checkpoint(tensors, metadata=Metadata(attributes=attributes, record=record))


def _write_file(ckpt: Checkpoint, target: Location) -> None:
    if (_METADATA,) in ckpt:
        raise Error(f"safetensors keeps the name {_METADATA} for itself. Rename that tensor.")
    # Widest first, as the library does, so that every tensor is aligned.
    ordered = sorted(ckpt.tensors.items(), key=lambda item: -dtypes.itemsize(item[1].dtype))
    header: dict[Any, Any] = dict.fromkeys(path[0] for path in ckpt.tensors)
    end = 0
    for (name,), tensor in ordered:
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (end, end + tensor.nbytes),
        }
        end += tensor.nbytes
    attributes = dict(ckpt.metadata.attributes)
    if ckpt.metadata.record is not None:
        attributes[_RECORD] = ckpt.metadata.record
    if attributes and "format" not in attributes and ckpt.metadata.record is not None:
        attributes |= {"format": "pt", _ADDED: "format"}
    if attributes:
        header = {_METADATA: attributes, **header}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise Error("its header would be over safetensors' 100 MB. Drop large plain values, or pass shard=SIZE.")
    with target.create() as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            out.write_tensor(tensor)

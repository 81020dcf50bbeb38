"""safetensors: a little-endian u64, that many bytes of JSON, and then the tensors' bytes with no gaps.

The JSON maps each name to its `dtype`, `shape` and `data_offsets`. `__metadata__` holds strings, and among them the
structure record.
"""

import json
import math
import re
from typing import Any

from ckport import (
    Checkpoint,
    Context,
    Damaged,
    Data,
    Error,
    Holds,
    Location,
    Metadata,
    Tensor,
    check_limit,
    dtypes,
    note,
)

from ..packed_floats import FLOAT4, packed, refuse_odd, unpacked
from .common.json_file import parse_json
from .hub import BIN, SAFETENSORS, Hub, is_hub_file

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
    "F4": FLOAT4,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA, _RECORD = "__metadata__", "ckport"
# transformers 4 refuses a file whose "format" is not one of these. The marks let a reader take ours away again.
_FORMATS = ("pt", "tf", "flax", "mlx")
_ADDED, _OWN_FORMAT = "ckport.added", "ckport.format"
_LARGEST_HEADER = 100_000_000  # the library's own limit
_DTYPE_CODE = re.compile(r"[A-Z]+\d+(_[A-Z\d]+)?")


class Safetensors(Hub):
    """A safetensors file, or a Hugging Face directory of them.

    shard=SIZE writes shards and an index. ties=once stores tied weights under one name, as save_model does.
    training_state=false leaves a Trainer's optimizer, scheduler and random state out of a directory.

    Example: ckport convert pytorch_model/ model/ --to 'safetensors shard=5GB'
    """

    suffix = SAFETENSORS
    holds = Holds(dtypes=_CODES, record=True, attributes=True, directory=True)

    def sniff(self, source: Location) -> bool:
        head = source.head
        return (head[8:].lstrip().startswith(b"{") and head[5:8] == b"\0\0\0") or self.claims(source)

    def read(self, source: Location, context: Context) -> Checkpoint:
        def read_bin(file: Location) -> Checkpoint:  # a pipeline may have components in both formats
            from .torch import read_torch

            return read_torch(file.data(), context.registry, file=file)

        return self.read_with(source, {SAFETENSORS: _read_file, BIN: read_bin})

    def read_file(self, file: Location, context: Context) -> Checkpoint:
        return _read_file(file)

    def write_file(self, ckpt: Checkpoint, file: Location, instead_of: Location | None) -> None:
        _write_file(ckpt, file, instead_of)


def _read_file(source: Location) -> Checkpoint:
    return read_safetensors(source.data())


def read_safetensors(data: Data) -> Checkpoint:
    start = 8 + int.from_bytes(data.read(0, 8), "little")
    body = data.slice(start)
    check_limit("header", start - 8, "bytes of header")
    header = parse_json(data.read(8, start), "its header")
    if not isinstance(header, dict):
        raise Damaged("its header is not a JSON object")
    attributes = header.pop(_METADATA, None) or {}
    if not isinstance(attributes, dict) or not all(isinstance(value, str) for value in attributes.values()):
        raise Damaged(f"its {_METADATA} is not a map of strings")
    try:
        "".join([*header, *attributes, *attributes.values()]).encode()
    except UnicodeEncodeError as error:  # JSON can spell half a surrogate pair
        raise Damaged("its header has text that is not Unicode") from error
    tensors = {(name,): _tensor(name, entry, body) for name, entry in header.items()}
    end = 0
    for low, high in sorted(entry["data_offsets"] for entry in header.values()):
        if low != end:
            raise Damaged("its tensors overlap or leave a gap")
        end = high
    if end != body.size:
        raise Damaged(f"it has {body.size - end:,} bytes after its last tensor")
    if attributes.pop(_ADDED, None) == "format":
        attributes.pop("format", None)
    if _OWN_FORMAT in attributes:
        attributes["format"] = attributes.pop(_OWN_FORMAT)
    record = attributes.pop(_RECORD, None)
    return Checkpoint(tensors, metadata=Metadata(attributes=attributes, record=record))


def _tensor(name: str, entry: Any, body: Data) -> Tensor:
    if not isinstance(entry, dict):
        raise Damaged(f"its header's entry for {name!r} is not a JSON object")
    code, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not isinstance(code, str) or not (code in _DTYPES or _DTYPE_CODE.fullmatch(code)):
        raise Damaged(f"{name!r} has the dtype {code!r:.80}, which is none of safetensors'")
    if not isinstance(shape, list):
        raise Damaged(f"{name!r} has the shape {shape!r:.80}, which is not a list")
    low, high = offsets if isinstance(offsets, list) and len(offsets) == 2 else (None, None)
    if type(low) is not int or type(high) is not int or not 0 <= low <= high:
        raise Damaged(f"{name!r} has the data_offsets {offsets!r:.80}, which are not a range of bytes")
    try:
        tensor = _typed(name, code, shape, body.slice(low, high))
    except Damaged as error:
        error.within(f"at {name!r}")
        raise
    # The file's size bounds every other tensor's axes.
    if low == high and math.prod(filter(None, shape)) * dtypes.itemsize(tensor.dtype) >= 1 << 63:
        raise Damaged(f"{name!r} has the shape {shape!r:.80}, which no array can have")
    return tensor


def _typed(name: str, code: str, shape: list[Any], data: Data) -> Tensor:
    if code in _DTYPES and _DTYPES[code] != FLOAT4:
        return Tensor(_DTYPES[code], shape, data)
    raw = Tensor("uint8", (data.size,), data)
    if code in _DTYPES:
        return Tensor(FLOAT4, shape, unpacked(raw).data)
    note(f"'{name}' is {code}{shape!s:.80}, a type that ckport lacks, and was opened as its bytes.", loss=True)
    return raw


def _write_file(ckpt: Checkpoint, target: Location, instead_of: Location | None) -> None:
    if (_METADATA,) in ckpt:
        raise Error(f"safetensors keeps the name {_METADATA} for itself", remedy="Rename that tensor.")
    refuse_odd(ckpt)
    # Widest first, as the library does, so that every tensor is aligned.
    ordered = sorted(ckpt.tensors.items(), key=lambda item: -dtypes.itemsize(item[1].dtype))
    header: dict[Any, Any] = dict.fromkeys(path[0] for path in ckpt.tensors)
    stored = [packed(tensor) if tensor.dtype == FLOAT4 else tensor for _, tensor in ordered]
    end = 0
    for ((name,), tensor), content in zip(ordered, stored, strict=True):
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (end, end + content.nbytes),
        }
        end += content.nbytes
    attributes = {**ckpt.metadata.attributes, **ckpt.metadata.aliases}
    if ckpt.metadata.record is not None:
        attributes[_RECORD] = ckpt.metadata.record
    is_for_hub = is_hub_file(target.name)
    if "format" not in attributes and (is_for_hub or ckpt.metadata.record is not None):
        attributes |= {"format": "pt", _ADDED: "format"}
    elif is_for_hub and attributes["format"] not in _FORMATS:
        attributes |= {"format": "pt", _OWN_FORMAT: attributes["format"]}
    if attributes:
        header = {_METADATA: attributes, **header}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise Error(
            "its header would be over safetensors' 100 MB", remedy="Drop large plain values, or pass shard=SIZE."
        )
    with target.create(instead_of=instead_of) as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for content in stored:
            out.write_tensor(content)

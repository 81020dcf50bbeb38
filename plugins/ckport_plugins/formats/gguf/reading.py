"""One GGUF file, or a model that llama-gguf-split has cut into several, as a checkpoint."""

import math
import re
from functools import partial
from typing import Any

from ckport import Checkpoint, Damaged, Data, Leaf, Location, Metadata, Opaque, Path, Tensor, dtypes, note
from ckport.text import some

from ...gguf_blocks import BLOCK_TYPES, BlockType, unknown_label
from ...messages import within
from ...tensors import integer
from ..common.trailing_bytes import note_tail
from .header import DTYPES, Header, TensorInfo, alignment_of, read_header

RECORD = "ckport.record"
_SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf")

_SPLIT_INDEX, _SPLIT_COUNT, _SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"
_BY_NUMBER = {kind.number: kind for kind in BLOCK_TYPES.values()}
#: Where a block has float16 scales, for the types that llama.cpp's tools can make big-endian. The rest is single bytes.
_SCALES_AT = {"Q4_0": (0,), "Q8_0": (0,), "Q4_K": (0, 2), "Q6_K": (208,), "MXFP4": (), "NVFP4": ()}


def split_files(file: Location) -> list[Location]:
    """All the files of the set that a name such as model-00002-of-00003.gguf belongs to; otherwise none."""
    if (match := _SPLIT_NAME.fullmatch(file.name)) is None:
        return []
    numbers = range(1, int(match["count"]) + 1)
    return [file.parent / f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in numbers]


def read_gguf(source: Location) -> Checkpoint:
    header = read_header(source.data())
    count = _split_fact(header, _SPLIT_COUNT) or 1
    files, lack = [(source, header)], None
    if count > 1 and len(named := split_files(source)) == count:
        files = _read_set(named, {source: header})
    elif count > 1:
        lack = (
            f"It is one of {count} split files, and without a name like NAME-00001-of-{count:05}.gguf for the others."
        )
    leaves: dict[Path, Leaf] = {}
    names: set[str] = set()
    for file, each in files:
        for info in each.tensors:
            if info.name in names:
                raise Damaged(f"it has two tensors named {info.name!r:.80}")
            names.add(info.name)
        try:
            leaves |= _leaves(file.data(), each)
        except Damaged as error:
            error.at(file, "read")
            raise
    properties = _model_metadata(files[0][1])
    record = properties.pop(RECORD, None)
    if not isinstance(record, str | None):
        raise Damaged(f"its {RECORD} is not a string")
    if record is not None:  # it refers to flat names, and gives the paths back
        leaves = {(".".join(map(str, path)),): leaf for path, leaf in leaves.items()}
        if len(leaves) < len(names):
            raise Damaged("two of its tensors have one name in its structure record")
    details = {"architecture": _architecture(properties), "files": len(files) if len(files) > 1 else None}
    details = {key: value for key, value in details.items() if value is not None}
    return Checkpoint(leaves, metadata=Metadata(properties=properties, record=record, details=details, partial=lack))


def _model_metadata(header: Header) -> dict[str, Any]:
    """Without the entries that only say how the model was cut into files."""
    splitting = (_SPLIT_INDEX, _SPLIT_COUNT, _SPLIT_TENSORS)
    return {key: value for key, value in header.metadata.items() if key not in splitting}


def _architecture(properties: dict[str, Any]) -> str | None:
    name = properties.get("general.architecture")
    return name if isinstance(name, str) else None


def _split_fact(header: Header, key: str) -> int | None:
    value = header.metadata.get(key)
    if (number := integer(value)) is None and value is not None:
        raise Damaged(f"its {key} is not an integer")
    return number


def _read_set(files: list[Location], known: dict[Location, Header]) -> list[tuple[Location, Header]]:
    if missing := [file.name for file in files if not file.exists()]:
        raise Damaged(f"it is split into {len(files)} files, and lacks {some(missing)}")
    headers = []
    for index, file in enumerate(files):
        try:
            header = known.get(file) or read_header(file.data())
            if (_split_fact(header, _SPLIT_INDEX), _split_fact(header, _SPLIT_COUNT)) != (index, len(files)):
                raise Damaged(f"its metadata does not say that it is file {index + 1} of {len(files)}")
        except Damaged as error:
            error.at(file, "read")
            raise
        headers.append(header)
    found = sum(len(header.tensors) for header in headers)
    for file, header in zip(files, headers, strict=True):
        if (promised := _split_fact(header, _SPLIT_TENSORS)) not in (None, found):
            raise Damaged(f"its files hold {found} tensors, but {file.name} is from a set with {promised}")
    return list(zip(files, headers, strict=True))


def _leaves(data: Data, header: Header) -> dict[Path, Leaf]:
    alignment = alignment_of(header.metadata)
    # A file without tensors, such as a vocabulary, may end before the padding.
    body = data.slice(min(header.size + -header.size % alignment, data.size))
    starts = sorted({info.offset for info in header.tensors})
    limits = dict(zip(starts, [*starts[1:], body.size], strict=False))
    leaves: dict[Path, Leaf] = {}
    end = 0
    for info in header.tensors:
        with within(f"at {info.name!r:.80}"):
            size = _size(info)
            stored = body.slice(info.offset, limits[info.offset] if size is None else info.offset + size)
            if info.offset + stored.size > limits[info.offset]:
                raise Damaged("its bytes overlap those of the next tensor")
            path, leaves[path] = _leaf(info, stored, header.big_endian)
        end = max(end, info.offset + stored.size)
    note_tail(body.slice(min(end + -end % alignment, body.size)), "the last tensor")
    if unknown := [info for info in header.tensors if _size(info) is None and not header.big_endian]:
        listed = some(f"{info.name!r} (type {info.type})" for info in unknown)
        note(f"Tensors of a type that ckport does not know were opened as plain bytes: {listed}.")
    if unread := [repr(path[0]) for path, leaf in leaves.items() if isinstance(leaf, Opaque)]:
        note(f"ckport cannot change the byte order of the blocks of {some(unread)}, and did not read them.", loss=True)
    return leaves


def _size(info: TensorInfo) -> int | None:
    """In bytes; None for an unknown type."""
    if math.prod(filter(None, info.shape)) >= 1 << 59:
        raise Damaged(f"no array can have the shape {list(info.shape)!r:.80}")
    if info.type in DTYPES:
        return math.prod(info.shape) * dtypes.itemsize(DTYPES[info.type])
    if (kind := _BY_NUMBER.get(info.type)) is None:
        return None
    if not info.shape or info.shape[-1] % kind.values:
        raise Damaged(f"the rows of the shape {list(info.shape)} are not whole {kind.name} blocks")
    return math.prod(info.shape) // kind.values * kind.size


def _leaf(info: TensorInfo, stored: Data, big_endian: bool) -> tuple[Path, Leaf]:
    if info.type in DTYPES:
        return (info.name,), Tensor.from_range(stored, 0, DTYPES[info.type], info.shape, big_endian=big_endian)
    kind = _BY_NUMBER.get(info.type)
    if big_endian and (kind is None or kind.name not in _SCALES_AT):
        return (info.name,), Opaque(f"big-endian blocks of the type {kind.name if kind else info.type}")
    if kind is None:
        return (info.name, unknown_label(info.type, info.shape)), Tensor("uint8", (stored.size,), stored)
    shape = (*info.shape[:-1], info.shape[-1] // kind.values * kind.size)
    return (info.name, kind.name), Tensor("uint8", shape, _little_endian(stored, kind) if big_endian else stored)


def _little_endian(stored: Data, kind: BlockType) -> Data:
    blocks = Tensor(f"void{8 * kind.size}", (stored.size // kind.size,), stored)
    return Tensor.from_function(partial(_swap_scales, _SCALES_AT[kind.name]), blocks, elementwise=True).data


def _swap_scales(offsets: tuple[int, ...], blocks: Any) -> Any:
    swapped = blocks.view("u1").reshape(len(blocks), -1).copy()
    for at in offsets:
        swapped[:, [at, at + 1]] = swapped[:, [at + 1, at]]
    return swapped.reshape(-1).view(blocks.dtype)

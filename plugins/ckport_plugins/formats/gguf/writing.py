"""Writing one GGUF file.

The core gives a writer flat names and only the dtypes that it declares. So the blocks NAME/Q4_K arrive as NAME.Q4_K,
and as raw bytes, which keeps them apart from an ordinary uint8 tensor, for which GGUF has no type.
"""

from ckport import Checkpoint, Data, Error, Location, Path, Tensor, note, quote_path

from ...gguf_blocks import BLOCK_TYPES, split_label, type_and_shape
from ...messages import at_path, listed
from .header import DTYPES, TensorInfo, alignment_of, encode_header
from .reading import RECORD

BLOCKS = "void8"
_TYPES = {dtype: number for number, dtype in DTYPES.items()}
_LONGEST_NAME, _MOST_AXES = 63, 4  # in ggml


def tensor_name(path: Path) -> str:
    """The name in the file, which is without the label of a type."""
    labelled = split_label(path)
    return ".".join(map(str, labelled[0] if labelled else path))


def with_raw_blocks(ckpt: Checkpoint) -> Checkpoint:
    """The checkpoint with its quantized tensors in the form that `write_gguf` takes."""
    alignment = alignment_of(ckpt.metadata.properties)
    tensors: dict[Path, Tensor] = {}
    for path, tensor in ckpt.tensors.items():
        if tensor.dtype in ("uint8", BLOCKS) and (labelled := split_label(path)) and labelled[0]:
            label = labelled[1]
            if label not in BLOCK_TYPES:  # nothing tells its bytes from the padding, which is read back with them
                padded = Data.join([tensor.data, Data.of(bytes(-tensor.nbytes % alignment))])
                tensor = Tensor("uint8", (padded.size,), padded)
            tensors[path] = tensor.view(BLOCKS)
            with at_path(path):
                type_and_shape(label, tensor)
        elif tensor.dtype == BLOCKS:
            raise Error(f"{quote_path(path)} is {BLOCKS}, which gguf cannot record", remedy="Drop it with a transform.")
    if not tensors:
        return ckpt
    ckpt = ckpt.replace({**ckpt, **tensors})
    if not _is_native(ckpt):
        return ckpt
    # The reader puts the labels beneath the names by itself, so they are no reason for a structure record.
    return ckpt.map_paths(lambda path: (".".join(map(str, path)),))


def _is_native(ckpt: Checkpoint) -> bool:
    """Whether it is no more than what a GGUF file without a structure record opens as."""
    are_distinct_tensors = len(set(ckpt.tensors.values())) == len(ckpt)
    own_paths = (labelled[0] if (labelled := split_label(path)) else path for path in ckpt)
    are_names = all(len(path) == 1 and type(path[0]) is str for path in own_paths)
    has_more = ckpt.kinds or ckpt.metadata.attributes or ckpt.metadata.step is not None
    return are_distinct_tensors and are_names and not has_more


def note_ggml_limits(ckpt: Checkpoint) -> None:
    """The format has neither limit, and the `gguf` package reads such a file."""
    beyond = [
        path
        for path, tensor in ckpt.tensors.items()
        if len(tensor_name(path).encode(errors="replace")) > _LONGEST_NAME or len(tensor.shape) > _MOST_AXES
    ]
    if beyond:
        note(
            f"llama.cpp will refuse the file, since it allows a name {_LONGEST_NAME} bytes and a tensor {_MOST_AXES} "
            f"axes: {listed(beyond)}."
        )


def write_gguf(ckpt: Checkpoint, target: Location) -> None:
    metadata = dict(ckpt.metadata.properties)
    if ckpt.metadata.record is not None:
        metadata[RECORD] = ckpt.metadata.record
    alignment = alignment_of(metadata)
    infos: dict[str, TensorInfo] = {}
    offset = 0
    for (name,), tensor in ckpt.tensors.items():
        info = _info(str(name), tensor, offset)
        if infos.setdefault(info.name, info) is not info:
            raise Error(f"two tensors would both be named {info.name!r}", remedy="Rename or drop one.")
        offset += tensor.nbytes + -tensor.nbytes % alignment
    with target.create() as out:
        out.write(encode_header(metadata, list(infos.values())))
        for tensor in ckpt.tensors.values():
            out.write(bytes(-out.tell() % alignment))
            out.write_tensor(tensor)
        out.write(bytes(-out.tell() % alignment))


def _info(name: str, tensor: Tensor, offset: int) -> TensorInfo:
    try:
        name.encode()
    except UnicodeEncodeError:
        raise Error(f"the name {name!r} is not Unicode", remedy="Rename that tensor.") from None
    if tensor.dtype == BLOCKS and (labelled := split_label((name,))):
        number, shape = type_and_shape(labelled[1], tensor)
        return TensorInfo(tensor_name((name,)), shape, number, offset)
    return TensorInfo(name, tensor.shape, _TYPES[tensor.dtype], offset)

"""The metadata of a GGUF file that is being written: where it comes from, and whether it fits the tensors."""

from collections import Counter
from typing import Any

from ckport import Checkpoint, Error, Location, argument, note
from ckport.text import some

from ...gguf_blocks import split_label
from .header import MAGIC, can_encode, read_header
from .reading import RECORD, model_metadata, split_files
from .writing import tensor_name

_ARCHITECTURE, _TOKENS = "general.architecture", "tokenizer.ggml.tokens"
_FILE_TYPE, _QUANTIZATION_VERSION = "general.file_type", "general.quantization_version"
_FILE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 32}


def metadata_for(ckpt: Checkpoint, other: Location | None) -> dict[str, Any]:
    """That of the `other` GGUF file if there is one, and otherwise the checkpoint's own."""
    metadata = _own(ckpt) if other is None else _borrowed(other)
    if any(map(split_label, ckpt.tensors)):
        if other is not None:  # these describe the blocks, not the model
            own = ckpt.metadata.properties
            metadata |= {key: own[key] for key in (_FILE_TYPE, _QUANTIZATION_VERSION) if key in own}
    else:
        _correct_file_type(metadata, ckpt)
    _note_misfits(metadata, ckpt)
    return metadata


def _own(ckpt: Checkpoint) -> dict[str, Any]:
    properties = {key: value for key, value in ckpt.metadata.properties.items() if key not in ("layout", RECORD)}
    held = {key: value for key, value in properties.items() if type(key) is str and can_encode(value)}
    if unheld := [str(key) for key in properties if key not in held]:
        note(f"The properties {some(unheld)} were left out, because GGUF has no type for them.", loss=True)
    return held


def _borrowed(file: Location) -> dict[str, Any]:
    file = next(iter(split_files(file)), file)  # only the first of a set has the metadata
    try:
        if not file.data().size or not file.head.startswith(MAGIC):
            raise Error("it is not a GGUF file", remedy="Give metadata= a GGUF file of the same model.")
        metadata = model_metadata(read_header(file.data()))
    except Error as error:
        error.at(file, "read")
        raise
    metadata.pop(RECORD, None)
    return metadata


def _correct_file_type(metadata: dict[str, Any], ckpt: Checkpoint) -> None:
    """After `cast` or `dequantize`, the entry would name a type that no weight has."""
    sizes = Counter[int]()
    for tensor in ckpt.tensors.values():
        if tensor.dtype in _FILE_TYPES and len(tensor.shape) > 1:
            sizes[_FILE_TYPES[tensor.dtype]] += tensor.nbytes
    if sizes and type(said := metadata.get(_FILE_TYPE)) is int and said not in sizes:
        metadata[_FILE_TYPE] = sizes.most_common(1)[0][0]


def _note_misfits(metadata: dict[str, Any], ckpt: Checkpoint) -> None:
    if _ARCHITECTURE not in metadata:
        borrowing = argument("dst_format", "gguf metadata=OTHER.gguf")
        note(
            "The file names no architecture, so llama.cpp cannot run it: that takes the model's sizes and its "
            f"tokenizer too. {borrowing} copies them from a GGUF file of the same model."
        )
        return
    shapes = {tensor_name(path): tensor.shape for path, tensor in ckpt.tensors.items()}
    if any(name.startswith("model.layers.") for name in shapes):
        porting = argument("transforms", "port gguf")
        note(f"The tensors have Hugging Face's names, which llama.cpp does not know. {porting} gives them GGUF's.")
    embedding, tokens = shapes.get("token_embd.weight", ()), metadata.get(_TOKENS)
    if len(embedding) == 2 and isinstance(tokens, list) and len(tokens) != embedding[0]:
        note(
            f"The tokenizer has {len(tokens):,} tokens and token_embd.weight has {embedding[0]:,} rows, "
            "so llama.cpp will refuse the file."
        )

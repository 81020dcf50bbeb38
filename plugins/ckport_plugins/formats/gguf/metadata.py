"""The metadata of a GGUF file that is being written: where it comes from, and whether it fits the tensors."""

import re
from collections import Counter
from typing import Any

from ckport import Checkpoint, Error, Location, Tensor, argument, note
from ckport.text import some

from ...gguf_blocks import split_label
from .deriving import ROPE_FACTORS, derive_model, derive_tokenizer
from .header import MAGIC, can_encode
from .reading import RECORD, read_gguf
from .writing import tensor_name

_ARCHITECTURE, _TOKENS = "general.architecture", "tokenizer.ggml.tokens"
_FILE_TYPE, _QUANTIZATION_VERSION = "general.file_type", "general.quantization_version"
_FILE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 32}
_EMBEDDING = "token_embd.weight"
#: Tensors that stand for settings, and that no other format has among a model's weights.
_SETTINGS = (ROPE_FACTORS, "rope_factors_long.weight", "rope_factors_short.weight")

Described = tuple[dict[str, Any], dict[str, Tensor]]


def described(ckpt: Checkpoint, other: Location | None) -> Checkpoint:
    """With the metadata of the `other` GGUF file, or else its own, or else what its config.json and tokenizer give."""
    tensors = {tensor_name(path): tensor for path, tensor in ckpt.tensors.items()}
    metadata, settings = _borrowed(other) if other else (_own(ckpt), {})
    if _ARCHITECTURE not in metadata:
        derived, settings = _derived(ckpt, tensors)
        metadata = derived | metadata
    if not any(map(split_label, ckpt.tensors)):
        _correct_file_type(metadata, ckpt)
    elif other is not None:  # these describe the blocks, not the model
        own = ckpt.metadata.properties
        metadata |= {key: own[key] for key in (_FILE_TYPE, _QUANTIZATION_VERSION) if key in own}
    _note_misfits(metadata, tensors)
    for name in sorted(settings.keys() - tensors.keys()):
        note(f"{name} was added, since llama.cpp takes the scaling of RoPE from it.")
        ckpt = ckpt.graft((name,), Checkpoint({(): settings[name]}))
    ckpt = ckpt.with_metadata(properties=metadata, layout=None)
    return _without_origin(ckpt) if _ARCHITECTURE in metadata else ckpt


def _without_origin(ckpt: Checkpoint) -> Checkpoint:
    """Without what only says how the source was saved.

    That alone would earn a model a structure record, which llama-quantize copies into files that it no longer fits.
    """
    attributes = {key: value for key, value in ckpt.metadata.attributes.items() if key != "format"}
    ckpt = ckpt.with_metadata(attributes=attributes, step=None)
    is_state_dict = list(ckpt.kinds) == [()] and ckpt.kinds[()].base == "dict"
    return Checkpoint(ckpt, metadata=ckpt.metadata) if is_state_dict else ckpt


def _own(ckpt: Checkpoint) -> dict[str, Any]:
    properties = {key: value for key, value in ckpt.metadata.properties.items() if key not in ("layout", RECORD)}
    held = {key: value for key, value in properties.items() if type(key) is str and can_encode(value)}
    if unheld := [str(key) for key in properties if key not in held]:
        note(f"The properties {some(unheld)} were left out, because GGUF has no type for them.", loss=True)
    return held


def _borrowed(file: Location) -> Described:
    try:
        if not file.data().size or not file.head.startswith(MAGIC):
            raise Error("it is not a GGUF file", remedy="Give metadata= a GGUF file of the same model.")
        other = read_gguf(file)
    except Error as error:
        error.at(file, "read")
        raise
    settings = {name: other.tensors[name,] for name in _SETTINGS if (name,) in other.tensors}
    return dict(other.metadata.properties), settings


def _derived(ckpt: Checkpoint, tensors: dict[str, Tensor]) -> Described:
    """As much as can be had. A note says what llama.cpp will lack."""
    metadata: dict[str, Any] = {}
    settings: dict[str, Tensor] = {}
    try:
        if _EMBEDDING not in tensors or len(tensors[_EMBEDDING].shape) != 2:
            raise Error(f"it has no {_EMBEDDING}")
        size = tensors[_EMBEDDING].shape[0]
        metadata, settings = derive_model(ckpt, size)
        if file_types := _file_types(ckpt):
            metadata[_FILE_TYPE] = file_types[0]
        metadata |= derive_tokenizer(ckpt, size)
    except Error as error:
        lack = "a tokenizer" if metadata else "the model's architecture, sizes and tokenizer"
        reason = f", and {error.cause}" if _EMBEDDING in tensors and ckpt.metadata.companions else ""
        borrowing = argument("dst_format", "gguf metadata=OTHER.gguf")
        note(
            f"llama.cpp cannot run the file without {lack}{reason}. {borrowing} takes that from the same model's GGUF."
        )
    return metadata, settings


def _file_types(ckpt: Checkpoint) -> list[int]:
    """Those of the unquantized weights, the commonest first."""
    sizes = Counter[int]()
    for tensor in ckpt.tensors.values():
        if tensor.dtype in _FILE_TYPES and len(tensor.shape) > 1:
            sizes[_FILE_TYPES[tensor.dtype]] += tensor.nbytes
    return [kind for kind, _ in sizes.most_common()]


def _correct_file_type(metadata: dict[str, Any], ckpt: Checkpoint) -> None:
    """After `cast` or `dequantize`, the entry would name a type that no weight has."""
    if (present := _file_types(ckpt)) and type(said := metadata.get(_FILE_TYPE)) is int and said not in present:
        metadata[_FILE_TYPE] = present[0]


def _note_misfits(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    if any(name.startswith("model.layers.") for name in tensors):
        porting = argument("transforms", "port gguf")
        note(f"The tensors have Hugging Face's names, which llama.cpp does not know. {porting} gives them GGUF's.")
    tokens, shape = metadata.get(_TOKENS), tensors[_EMBEDDING].shape if _EMBEDDING in tensors else ()
    if len(shape) == 2 and isinstance(tokens, list) and len(tokens) != shape[0]:
        note(f"llama.cpp will refuse the file: it has {len(tokens):,} tokens and {_EMBEDDING} has {shape[0]:,} rows.")
    layers = {match[1] for name in tensors if (match := re.match(r"blk\.(\d+)\.", name))}
    key = f"{metadata.get(_ARCHITECTURE)}.block_count"
    if layers and type(said := metadata.get(key)) is int and said != len(layers):
        note(f"llama.cpp will refuse the file, since {key} is {said} and the tensors have {len(layers)} layers.")
    if narrow := [name for name, tensor in tensors.items() if _is_narrow_vector(name, tensor)]:
        casting = argument("transforms", "cast float32 *norm.weight")
        note(f"llama.cpp computes with norms and biases only in float32: {some(narrow)}. {casting} widens the norms.")


def _is_narrow_vector(name: str, tensor: Tensor) -> bool:
    return name.startswith("blk.") and len(tensor.shape) == 1 and tensor.dtype in ("float16", "bfloat16")

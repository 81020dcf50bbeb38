"""A Hugging Face model's `config.json`, and the JSON files like it that go along with the weights.

The writers, the transforms and the maps all read and edit it through these functions.
"""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckport import Checkpoint, Data, Error, Tensor, check_limit

Config = dict[str, Any]

CONFIG = "config.json"
DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5, and 4
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")  # the last is MLX's
#: The dtypes in which a model can be built.
MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
#: The usual names of the two weights that have a row for each token.
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|word_embeddings|wte|shared|embed_in|tok_embeddings|tokens_embed)\.weight$")
HEAD = re.compile(r"(^|\.)(lm_head(\.decoder)?|embed_out|proj_out|predictions\.decoder|vocab_projector)\.weight$")


def parse_config(data: Data, name: object, *, remedy: str = "Fix it, or download it again.") -> Config:
    """As transformers reads it: of a key that is there twice, the last counts."""
    check_limit("header", data.size, f"bytes in {name}")
    try:
        config = json.loads(data.read())
    except (ValueError, RecursionError) as error:
        raise Error(f"{name} is not valid JSON ({error})", remedy=remedy) from error
    if not isinstance(config, dict):
        raise Error(f"{name} is not a JSON object", remedy=remedy)
    return config


def encode_config(config: Config) -> Data:
    return Data.of(json.dumps(config, indent=2).encode() + b"\n")


def read_config(ckpt: Checkpoint, name: str = CONFIG) -> Config:
    """A companion's content, as a copy to edit. It is empty if the checkpoint has no such companion."""
    data = ckpt.metadata.companions.get(name)
    return {} if data is None else parse_config(data, name)


def with_config(ckpt: Checkpoint, config: Config, name: str = CONFIG) -> Checkpoint:
    """The checkpoint with this content in a companion. If nothing has changed, the file stays to the byte."""
    if config == read_config(ckpt, name):
        return ckpt
    return ckpt.with_metadata(companions={**ckpt.metadata.companions, name: encode_config(config)})


def sections(config: Config) -> Iterator[tuple[str, Config]]:
    """The config, and then those nested in it for the parts of a model, each with a prefix such as "text_config."."""
    found = [("", config)]
    for prefix, section in found:
        yield prefix, section
        found += [(f"{prefix}{key}.", value) for key, value in section.items() if is_section(key, value)]


def is_section(key: str, value: object) -> bool:
    """A classifier's labels are no settings, though one may be called "depth"."""
    return isinstance(value, dict) and key not in (*QUANTIZATION_KEYS, "label2id", "id2label")


def stated_dtype(section: Config) -> str | None:
    """The dtype in which `from_pretrained` builds the model, or the part that this section is for."""
    stated = (section.get(key) for key in DTYPE_KEYS)
    return next((dtype for dtype in stated if dtype in MODEL_DTYPES), None)


def main_dtype(tensors: Mapping[str, Tensor]) -> str | None:
    """The dtype of most floating-point elements. Norms and buffers are often kept wider than the rest."""
    elements: Counter[str] = Counter()
    for tensor in tensors.values():
        if tensor.dtype in MODEL_DTYPES:
            elements[tensor.dtype] += math.prod(tensor.shape)
    return max(elements, key=elements.__getitem__, default=None)


def by_name(ckpt: Checkpoint) -> dict[str, Tensor]:
    """The tensors under the names that torch gives them."""
    return {".".join(map(str, path)): tensor for path, tensor in ckpt.tensors.items()}

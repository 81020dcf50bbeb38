"""A model's `config.json`: keeping its dtype true, and finding what it says against the tensors.

Architectures name their sizes and tensors as they like, so each check asks little: that a size is met somewhere, or
that one which the source's tensors met is met still.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ckport import Data, Error, Tensor, limit

from ...model_config import (
    CONFIG,
    DTYPE_KEYS,
    EMBEDDING,
    MODEL_DTYPES,
    QUANTIZATION_KEYS,
    Config,
    is_section,
    parse_config,
    sections,
)

Tensors = Mapping[str, Tensor]

_QUANTIZED_DTYPE = re.compile(r"u?int(2|4|8|16|32)|float[468]_.*")
_SCALE = re.compile(r"(weight|input|[kv])_scale|scales$|absmax|quant")

_LAYER = re.compile(r"(?:layers?|blocks?|\bh)[._/](\d+)(?=[._/]|$)")
_POSITIONS = re.compile(r"pos|wpe|\bpe\b", re.IGNORECASE)
_NORM = re.compile(r"norm|(^|[._])ln", re.IGNORECASE)
_HALVES = {"encoder_layers": "encoder.", "decoder_layers": "decoder."}
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", *_HALVES)
_PREDICTION_LAYERS = re.compile(r".*(nextn|mtp).*")
_WIDTHS = ("hidden_size", "n_embd", "d_model")
# These share layers, pad their embeddings, or mean something else by the usual keys.
_IRREGULAR = re.compile(
    r"albert|clap|csm|dory|efficientnet|hrm|kyutai|mask2former|mllama|moshi|neomme|oneformer|ovis|Autoencoder|T5Film"
)

_LAYER_COUNT_KEY = re.compile(r".*(layers?|depth|blocks)")
_SIZE_KEY = re.compile(r".*(size|dim|channels|experts|embeddings|positions)|n_embd|n_inner|d_model|d_ff|dim|r")
# With another value for one of these, the same tensors fail to load or compute something else.
_ARCHITECTURE_KEY = re.compile(
    r"model_type|_class_name|peft_type|lora_alpha|r|(hidden|intermediate|vocab)_size|(head|ffn)_dim|n_embd|d_model|d_ff"
    r"|(num|n|encoder|decoder)_(\w+_)?(layers?|heads?|experts)"
)


def try_parse(data: Data) -> Config | None:
    """None for a file that is no JSON object. That one goes along as any other file does."""
    if data.size > limit("header"):
        return None
    content = Data.of(data.read())  # a file that cannot be read is an error all the same
    try:
        return parse_config(content, CONFIG)
    except Error:
        return None


def with_dtype(config: Config, dtype: str) -> Config:
    """A copy with `dtype` wherever the config states one. Where it states none, the libraries go by the tensors."""
    changed: Config = json.loads(json.dumps(config))
    for _, section in sections(changed):
        section.update({key: dtype for key in DTYPE_KEYS if section.get(key) in MODEL_DTYPES})
    return changed


def differ_only_in_dtype(one: Config, other: Config) -> bool:
    return with_dtype(one, "float32") == with_dtype(other, "float32")


def contradictions(config: Config, tensors: Tensors, before: Tensors | None) -> Iterator[str]:
    """What `config` says of sizes and quantization that is not so. `before` are the tensors that it came with."""
    has_own_code = before is not None and "auto_map" in config  # which may read the keys in any way
    architecture = config.get("model_type") or config.get("_class_name")
    if not has_own_code and not _IRREGULAR.match(str(architecture)):
        yield from _unmet_sizes(config, tensors)
    if before is not None:
        yield from _changed_sizes(config, tensors, before)
    says_quantized = any(config.get(key) for key in QUANTIZATION_KEYS)
    is_quantized, was_quantized = _has_quantized(tensors), before is not None and _has_quantized(before)
    if says_quantized and not is_quantized and (was_quantized or not any(map(_SCALE.search, tensors))):
        yield "it has a quantization_config, but no tensor is quantized"
    # The first quantized models kept their settings in a file of their own.
    if not says_quantized and not was_quantized and _is_mostly_quantized(tensors):
        yield "it has no quantization_config, but most tensors are quantized"


def differences(config: Config, own: Config) -> Iterator[str]:
    """Where `config` describes another architecture than the weights' `own` config does."""
    theirs = {section + key: value for section, key, value in _settings(own) if _ARCHITECTURE_KEY.fullmatch(key)}
    for section, key, value in _settings(config):
        wanted = theirs.get(section + key)
        if wanted is not None and value is not None and value != wanted:
            yield f"{section}{key} is {value}, but the source's is {wanted}"


def _settings(config: Config) -> Iterator[tuple[str, str, Any]]:
    """The section's prefix, the key and the value of each setting."""
    for prefix, section in sections(config):
        yield from ((prefix, key, value) for key, value in section.items() if not is_section(key, value))


def _unmet_sizes(config: Config, tensors: Tensors) -> Iterator[str]:
    depths = set(_stack_depths(tensors))
    # Layers that predict further tokens are stored after the others, and counted apart.
    further = [value for _, key, value in _settings(config) if _PREDICTION_LAYERS.fullmatch(key) and type(value) is int]
    embeddings = [tensor.shape for name, tensor in tensors.items() if EMBEDDING.search(name) and len(tensor.shape) == 2]
    norms = [tensor.shape for name, tensor in tensors.items() if len(tensor.shape) == 1 and _NORM.search(name)]
    vocabularies, widths = {rows for rows, _ in embeddings}, {shape[-1] for shape in embeddings + norms}
    for section, key, value in _settings(config):
        if section not in ("", "text_config.") or type(value) is not int:
            continue
        if key in _HALVES and not any(_HALVES[key] in name for name in tensors):
            continue  # half of a model is saved with the config of the whole
        if key in _LAYER_COUNTS and depths and depths.isdisjoint(value + extra for extra in (0, *further)):
            yield f"{section}{key} is {value}, but the tensors have {_either(depths)} layers"
        if key == "vocab_size" and vocabularies and value not in vocabularies:
            yield f"{section}{key} is {value}, but the embedding has {_either(vocabularies)} rows"
        if key in _WIDTHS and embeddings and value not in widths:
            yield f"{section}{key} is {value}, but the tensors are {_either(widths)} wide"


def _changed_sizes(config: Config, tensors: Tensors, before: Tensors) -> Iterator[str]:
    depths = Counter(_stack_depths(tensors))
    counts = Counter(
        value for _, key, value in _settings(config) if type(value) is int and _LAYER_COUNT_KEY.fullmatch(key)
    )
    # An encoder and a decoder may have been equally deep, and the setting that is left then counts the other.
    lost_depths = {depth for depth in Counter(_stack_depths(before)) - depths if counts[depth] > depths[depth]}
    resized: defaultdict[int, list[str]] = defaultdict(list)  # the tensors that have lost each size
    for name, tensor in tensors.items():
        if name in before:
            for size in set(before[name].shape) - set(tensor.shape):
                resized[size].append(name)
    for section, key, value in _settings(config):
        if type(value) is not int:
            continue
        if value in lost_depths and _LAYER_COUNT_KEY.fullmatch(key):
            yield f"{section}{key} is {value}, but a stack of that many layers has been changed"
        if names := [name for name in resized[value] if _may_be_size_of(key, name)]:
            yield f"{section}{key} is {value}, but '{names[-1]}' is now {tensors[names[-1]]}"


def _may_be_size_of(key: str, tensor_name: str) -> bool:
    """The longest sequence is often as large as the vocabulary or the MLP, by chance."""
    is_about_positions = "position" in key
    return bool(_SIZE_KEY.fullmatch(key) and (not is_about_positions or _POSITIONS.search(tensor_name)))


def _stack_depths(tensors: Tensors) -> list[int]:
    """The number of layers in each stack, such as `model.layers`."""
    stacks: defaultdict[str, set[str]] = defaultdict(set)
    for name in tensors:
        if layer := _LAYER.search(name):
            stacks[name[: layer.start(1)]].add(layer[1])
    return [len(numbers) for numbers in stacks.values()]


def _is_quantized(tensor: Tensor) -> bool:
    return len(tensor.shape) >= 2 and _QUANTIZED_DTYPE.fullmatch(tensor.dtype) is not None


def _has_quantized(tensors: Tensors) -> bool:
    return any(map(_is_quantized, tensors.values()))


def _is_mostly_quantized(tensors: Tensors) -> bool:
    weights = [tensor for name, tensor in tensors.items() if name.endswith("weight") and len(tensor.shape) >= 2]
    return 2 * sum(map(_is_quantized, weights)) > len(weights)


def _either(sizes: set[int]) -> str:
    return " or ".join(map(str, sorted(sizes)))

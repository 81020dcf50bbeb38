"""What llama.cpp needs to know of a Llama, Mistral or Qwen model, from the files that came with its weights."""

import math
import struct
from typing import Any

from ckport import Checkpoint, Data, Error, Tensor, check_limit

from ...model_config import read_config
from ...text_files import decode_text_file
from .tokenizer import Json, tokenizer_entries

ROPE_FACTORS = "rope_freqs.weight"
_TEMPLATE = "chat_template.jinja"
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}


def derive_model(ckpt: Checkpoint, vocabulary_size: int) -> tuple[Json, dict[str, Tensor]]:
    """The model's entries, and any tensor that stands for a setting. Raises `Error` if they cannot be had."""
    config = read_config(ckpt)
    if (architecture := _ARCHITECTURES.get(str(config.get("model_type")))) is None:
        raise Error(f"ckport derives that only from a config.json of the types {', '.join(_ARCHITECTURES)}")
    width, heads = _positive(config, "hidden_size"), _positive(config, "num_attention_heads")
    head_size = _positive(config, "head_dim", width // heads)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}  # transformers 5, and 4
    if not isinstance(rope, dict):
        raise Error("the RoPE settings of its config.json are not an object")
    base = _real(config | rope, "rope_theta", 10_000.0)
    entries = {
        "block_count": _positive(config, "num_hidden_layers"),
        "context_length": _positive(config, "max_position_embeddings"),
        "embedding_length": width,
        "feed_forward_length": _positive(config, "intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": _positive(config, "num_key_value_heads", heads),
        "attention.layer_norm_rms_epsilon": _real(config, "rms_norm_eps", 1e-6),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "vocab_size": vocabulary_size,
        "rope.freq_base": base,
        "rope.dimension_count": head_size,
    }
    scaling, tensors = _rope_scaling(rope, base, head_size, entries["context_length"])
    named = {f"{architecture}.{key}": value for key, value in (entries | scaling).items()}
    return {"general.architecture": architecture, "general.type": "model", **named}, tensors


def derive_tokenizer(ckpt: Checkpoint, vocabulary_size: int) -> Json:
    """The tokenizer's entries. Raises `Error` if they cannot be had."""
    companions = ckpt.metadata.companions
    if "tokenizer.json" not in companions:
        raise Error("the source has no tokenizer.json")
    settings = read_config(ckpt, "special_tokens_map.json") | read_config(ckpt, "tokenizer_config.json")
    tokenizer, config = read_config(ckpt, "tokenizer.json"), read_config(ckpt)
    entries = tokenizer_entries(tokenizer, settings, config, vocabulary_size)
    template = settings.get("chat_template")
    if (file := companions.get(_TEMPLATE)) is not None:
        check_limit("header", file.size, f"bytes in {_TEMPLATE}")
        try:
            template = decode_text_file(file.read())
        except Error as error:
            raise Error(f"in {_TEMPLATE}, {error.cause}") from None
    for each in template if isinstance(template, list) else [{"name": "default", "template": template}]:
        match each:
            case {"name": str(name), "template": str(text)}:
                entries["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = text
    return entries


def _rope_scaling(rope: Json, base: float, head_size: int, context: Any) -> tuple[Json, dict[str, Tensor]]:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return {}, {}
    if kind == "llama3":
        return {}, {ROPE_FACTORS: _llama3_factors(rope, base, head_size)}
    has_tuning = any(rope.get(key) is not None for key in ("attention_factor", "beta_fast", "beta_slow", "mscale"))
    if kind not in ("linear", "yarn") or has_tuning:
        raise Error(f"ckport does not translate this RoPE scaling of the type {kind!r:.80}")
    entries = {"rope.scaling.type": kind, "rope.scaling.factor": _real(rope, "factor")}
    if kind == "yarn":
        entries["rope.scaling.original_context_length"] = _positive(rope, "original_max_position_embeddings", context)
    return entries, {}


def _llama3_factors(rope: Json, base: float, head_size: int) -> Tensor:
    """What each frequency is divided by: the whole factor if it turns seldom in the old context, and 1 if often."""
    factor, seldom, often = (_real(rope, key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    context = _positive(rope, "original_max_position_embeddings")
    check_limit("leaves", head_size, "elements in a head")
    factors = []
    for index in range(0, head_size, 2):
        turns = context / (2 * math.pi * base ** (index / head_size))
        kept = 0.0 if turns <= seldom else 1.0 if turns >= often else (turns - seldom) / (often - seldom)
        factors.append(1 / ((1 - kept) / factor + kept))
    return Tensor("float32", (len(factors),), Data.of(struct.pack(f"<{len(factors)}f", *factors)))


def _positive(config: Json, key: str, default: int | None = None) -> int:
    value = config.get(key) or default
    if type(value) is not int or not 0 < value < 1 << 32:
        raise Error(f"its config.json has no usable {key}")
    return value


def _real(config: Json, key: str, default: float | None = None) -> float:
    value = config.get(key) or default
    if not isinstance(value, int | float) or not 1e-38 < value < 1e38:
        raise Error(f"its config.json has no usable {key}")
    return float(value)

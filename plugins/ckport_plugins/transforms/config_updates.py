"""Keeping a model's config true after its tensors were resized or its layers chosen.

A setting follows only where it is clear which one is meant. The writer reports one that no longer fits as a loss.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckport import Checkpoint, note
from ckport.text import some

from ..model_config import EMBEDDING, HEAD, Config, by_name, read_config, sections, with_config

_PER_TOKEN = re.compile(rf"{EMBEDDING.pattern}|{HEAD.pattern}|(lm_head|decoder|predictions|projector|logits)[._]bias$")
#: The sizes that no other setting depends on, each with what stands in the names of the tensors that have it.
_SIZES = {
    re.compile("max_position_embeddings|n_positions|n_ctx"): re.compile(r"wpe|pos"),
    re.compile("intermediate_size|n_inner|ffn_dim|d_ff"): re.compile(r"mlp|ffn|feed_forward|intermediate|fc\d|Dense"),
    re.compile("type_vocab_size"): re.compile("token_type"),
}
_LAYER_COUNT = re.compile(r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth")
#: The parts of a model that may each have layers. A name that has several of these words is of the first.
_PARTS = [re.compile(words) for words in ("vision|visual", "audio", "text|language", "decoder", "encoder")]
#: Settings by which a layer's number decides what it computes.
_BY_NUMBER = re.compile(
    r"first_k_dense_replace|mlp_only_layers|scale_attn_by_inverse_layer_idx|use_sliding_window|attention_types"
    r"|num_kv_shared_layers|cross_attention_layers|\w*(_layer_(period|freq|step|indices|ids)|_sparse_step|_interval)"
    r"|sliding_window_pattern|global_attn_every_n_layers"
)
_ALTERNATING = re.compile("gemma[23]|cohere2")  # without layer_types, sliding and full attention take turns


class _Setting(NamedTuple):
    prefix: str
    section: Config
    key: str

    def __str__(self) -> str:
        return self.prefix + self.key


def follow_sizes(before: Checkpoint, after: Checkpoint) -> Checkpoint:
    """`after`, with the sizes in its config that have changed wherever they occur."""
    if not (config := read_config(after)):
        return after
    old, new = by_name(before), by_name(after)
    resized: dict[tuple[int, int], list[str]] = {}
    for name in old.keys() & new.keys():
        for sizes in zip(old[name].shape, new[name].shape, strict=False):
            if sizes[0] != sizes[1]:
                resized.setdefault(sizes, []).append(name)
    for (was, now), names in resized.items():
        left = [name for name, tensor in new.items() if was in tensor.shape and name not in names]
        is_vocabulary = any(
            EMBEDDING.search(name) and old[name].shape[0] == was != new[name].shape[0] for name in names
        )
        if is_vocabulary and not any(map(_PER_TOKEN.search, left)):
            _set(_settings(config, re.compile("(decoder_)?vocab_size"), was), now)
            _check_token_ids(config, was, now)
        for keys, holders in _SIZES.items():
            if any(map(holders.search, names)) and not any(map(holders.search, left)):
                _set(_settings(config, keys, was), now)
    return with_config(after, config)


def follow_layers(ckpt: Checkpoint, depths: Mapping[str, int], kept: Mapping[str, Sequence[int]]) -> Checkpoint:
    """`depths` has how many layers each stack had, and `kept` the numbers of those that the changed ones have now."""
    config = read_config(ckpt)
    counts = {stack: _count_of(stack, depths, kept, config) for stack in kept}
    for stack, numbers in kept.items():
        if config and not counts[stack] and len(numbers) != depths[stack]:
            note(f"config.json does not say clearly which setting counts '{stack}*'. Correct it.", loss=True)
        for setting in counts[stack]:
            if setting.section[setting.key] == depths[stack]:  # two stacks may share it
                _follow_lists(setting.section, depths[stack], numbers, is_shared=len(_counts_in(setting)) > 1)
                _set([setting], len(numbers))
    return with_config(ckpt, config)


def _count_of(
    stack: str, depths: Mapping[str, int], kept: Mapping[str, Sequence[int]], config: Config
) -> list[_Setting]:
    """The settings that count a stack's layers."""
    found = _settings(config, _LAYER_COUNT, depths[stack])
    rivals = [other for other, depth in depths.items() if depth == depths[stack] and kept.get(other) != kept[stack]]
    if not rivals:
        return found
    if _part(stack) in map(_part, rivals):
        return []
    own = [setting for setting in found if _part(str(setting)) == _part(stack)]
    # A setting that names no part, as T5's num_layers, counts the one that has none of its own.
    named = {_part(str(setting)) for setting in found}
    is_last = all(_part(rival) is not None and _part(rival) in named for rival in rivals)
    unnamed = [setting for setting in found if _part(str(setting)) in (None, _PARTS[2])]
    return own or (unnamed if is_last else [])


def _part(name: str) -> re.Pattern[str] | None:
    return next((part for part in _PARTS if part.search(name)), None)


def _counts_in(setting: _Setting) -> list[str]:
    return list(filter(_LAYER_COUNT.fullmatch, setting.section))


def _follow_lists(section: Config, depth: int, numbers: Sequence[int], *, is_shared: bool) -> None:
    """Choose from the lists that have an entry for each layer, and note what else goes by a layer's number."""
    lists = [key for key, value in section.items() if isinstance(value, list) and len(value) == depth]
    lists = [key for key in lists if "layer" in key and not _BY_NUMBER.fullmatch(key) and not is_shared]
    for key in lists:
        section[key] = [section[key][number] for number in numbers]
    if type(section.get("max_window_layers")) is int:
        section["max_window_layers"] = min(section["max_window_layers"], len(numbers))
    if list(numbers) == list(range(len(numbers))):
        return
    doubtful = [key for key, value in section.items() if _BY_NUMBER.fullmatch(key) and _is_uneven(key, value)]
    if "layer_types" in lists:  # which says what these used to
        doubtful = [key for key in doubtful if not re.search("sliding|attention_interval|attn_every", key)]
    elif _ALTERNATING.match(str(section.get("model_type"))):
        doubtful.append("model_type")
    if doubtful:
        note(f"By {some(doubtful)} in config.json, a layer's number decides what it computes. Check that.", loss=True)


def _is_uneven(key: str, value: object) -> bool:
    is_every_layer = type(value) is int and value == 1 and key.endswith(("step", "freq", "period", "interval"))
    return bool(value) and not is_every_layer


def _settings(config: Config, keys: re.Pattern[str], value: int) -> list[_Setting]:
    return [each for each in _integers(config) if keys.fullmatch(each.key) and each.section[each.key] == value]


def _integers(config: Config) -> Iterator[_Setting]:
    for prefix, section in sections(config):
        yield from (_Setting(prefix, section, key) for key, value in section.items() if type(value) is int)


def _set(settings: Sequence[_Setting], value: int) -> None:
    for setting in settings:
        if setting.section[setting.key] != value:
            note(f"In config.json, {setting} is now {value}.")
            setting.section[setting.key] = value


def _token_ids(config: Config) -> Iterator[tuple[str, int]]:
    """Each with its setting's name. `eos_token_id` may list several."""
    for prefix, section in sections(config):
        for key in (key for key in section if key.endswith("_token_id")):
            ids = section[key] if isinstance(section[key], list) else [section[key]]
            yield from ((prefix + key, each) for each in ids if type(each) is int)


def _check_token_ids(config: Config, was: int, now: int) -> None:
    if gone := dict.fromkeys(name for name, token in _token_ids(config) if now <= token < was):
        note(f"In config.json, {some(gone)} is no longer in the vocabulary. Correct it.", loss=True)
    if now < was:
        note(f"The tokenizer was not changed, so it may give ids of {now:,} and more.")

"""The LoRA files of diffusers, which have no `adapter_config.json`.

`save_lora_weights` puts a pipeline's component before each name, as in `unet.mid_block.….to_q.lora_A.weight`. Newer
files have PEFT's settings among their attributes, under the same prefixes. Without them, alpha is each layer's rank.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from ckport import Checkpoint, Data, Tensor, note

from ...model_config import Config, by_name, parse_config

WEIGHTS = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
_SETTINGS = "lora_adapter_metadata"
_COMPONENT = re.compile(r"(unet|transformer|text_encoder)(_\d)?\.")
_OWN_FACTOR = re.compile(r"\.lora(_linear_layer)?\.(?P<direction>down|up)(?=\.weight$)")
_FACTORS = {"down": ".lora_A", "up": ".lora_B"}


def is_lora(ckpt: Checkpoint) -> bool:
    names = by_name(ckpt)
    return bool(names) and (_SETTINGS in ckpt.metadata.attributes or all(map(_COMPONENT.match, names)))


def peft_adapters(ckpt: Checkpoint) -> Iterator[tuple[str, dict[str, Tensor], Config]]:
    """The file as adapters of PEFT's: for each, the prefix of its component, its tensors and its config."""
    settings = parse_config(Data.of(ckpt.metadata.attributes.get(_SETTINGS, "{}").encode()), f"its {_SETTINGS}")
    is_of_one_model = "r" in settings  # as a model's own `save_lora_adapter` writes it
    components: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for stored, tensor in by_name(ckpt).items():
        prefix = "" if is_of_one_model else stored.partition(".")[0] + "."
        name = _OWN_FACTOR.sub(lambda factor: _FACTORS[factor["direction"]], stored.removeprefix(prefix))
        components[prefix][name] = tensor
    for prefix, tensors in components.items():
        if config := {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}:
            yield prefix, tensors, config
            continue
        note("The LoRA does not record its alpha. It was taken to be the rank, as diffusers does; scale= changes that.")
        has_magnitudes = any("lora_magnitude_vector" in name for name in tensors)
        for rank, of_rank in _by_rank(tensors).items():
            yield prefix, of_rank, {"r": rank, "lora_alpha": rank, "use_dora": has_magnitudes}


def _by_rank(tensors: dict[str, Tensor]) -> dict[int, dict[str, Tensor]]:
    """What belongs to no layer goes with the first, to be refused there."""
    ranks = {_module(name): tensor.shape[0] for name, tensor in tensors.items() if ".lora_A." in name and tensor.shape}
    first = next(iter(ranks.values()), 1)
    groups: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        groups[ranks.get(_module(name), first)][name] = tensor
    return groups


def _module(name: str) -> str:
    return name.partition(".lora_")[0]

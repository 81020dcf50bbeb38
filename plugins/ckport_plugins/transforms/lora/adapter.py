"""A PEFT adapter: `adapter_config.json`, and tensors named `base_model.model.MODULE.lora_A.weight` and so on."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from ckport import Checkpoint, Context, Conversion, Error, Location, Tensor, dtypes
from ckport.text import some

from ...model_config import Config, by_name, parse_config
from . import diffusers

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", *diffusers.WEIGHTS)
_PREFIX = "base_model.model."
# A state dict that PEFT did not save itself has the adapter's name, such as "default", after the role.
_LORA = re.compile(
    r"(?P<module>.+)\.lora_(?P<role>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(\.(?!weight$|bias$)[^.]+)?(\.weight|(?P<bias>\.bias))?"
)
_TOKENS = re.compile(r"(?P<module>.+)\.token_adapter\.trainable_tokens_delta(\.[^.]+)?")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.[^.]+(?=\.))?)(?=\.)")
_IN_PEFT = "Merge it with PEFT itself, if PEFT can."
#: Settings with which the merged weight is something other than W + scaling * B @ A.
_UNSUPPORTED = {
    "alora_invocation_tokens": "applies only after certain tokens",
    "arrow_config": "routes between several adapters",
    "kasa_config": "truncates the base's weights",
    "layer_replication": "repeats the base's layers",
    "target_parameters": "adapts bare parameters, such as fused experts",
    "use_bdlora": "is block-diagonal",
    "use_qalora": "pools its inputs",
}
_LARGEST_FLOAT32 = 3.4e38
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@dataclass(frozen=True)
class Layer:
    module: str
    a: Tensor  # [rank, in, ...]
    b: Tensor  # [out, rank, ...]
    scaling: float
    is_embedding: bool
    bias: Tensor | None  # B's
    magnitude: Tensor | None  # DoRA's


@dataclass
class Adapter:
    """Every tensor of the file is in one of these, under the names of the model that it was trained on."""

    place: str
    config: Config
    layers: list[Layer] = field(default_factory=list)
    saved: dict[str, Tensor] = field(default_factory=dict)  # whole tensors, which take the place of the base's
    tokens: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)  # the rows of an embedding that trained

    def has_own_copy_of(self, name: str) -> bool:
        """Whether a tensor is of a module that PEFT copied and trained whole."""
        modules = self.config.get("modules_to_save") or ()
        return any(f"{module}." in name or name == module for module in modules)


def has_lora_names(ckpt: Checkpoint) -> bool:
    return any(map(_LORA.fullmatch, by_name(ckpt)))


def open_adapter(place: str, step: str | None, context: Context) -> Adapter:
    location = context.locate(place)
    # Its file is named, since the optimizer's state or a model may lie beside it.
    file = _weights_in(location) if step is None else None
    if file is None and location.is_dir():
        with Conversion(location, step=step, registry=context.registry) as run:
            file = _weights_in(run.inputs()[0].location)
    ckpt = context.open(location, step=step) if file is None else context.open(file)
    source = ckpt.metadata.source or location
    try:
        return _read(ckpt, source)
    except Error as error:
        error.at(source, "use")
        raise


def _weights_in(directory: Location) -> Location | None:
    names = directory.names()
    return next((directory / name for name in _WEIGHTS if name in names), None)


def _read(ckpt: Checkpoint, source: Location) -> Adapter:
    file = (source if source.is_dir() else source.parent) / _CONFIG
    if file.is_file() and source.name not in diffusers.WEIGHTS:
        return _sorted(by_name(ckpt), _checked(parse_config(file.data(), f"its {_CONFIG}")), str(source))
    if not diffusers.is_lora(ckpt):
        raise Error(
            f"there is no {_CONFIG} with it, so it is not a PEFT adapter, or its scaling is unknown",
            remedy="Name the directory that PEFT's save_pretrained or diffusers' save_lora_weights wrote.",
        )
    whole = Adapter(str(source), {})
    for prefix, tensors, config in diffusers.peft_adapters(ckpt):
        part = _sorted(tensors, _checked(config), whole.place)
        whole.layers += [replace(layer, module=prefix + layer.module) for layer in part.layers]
        whole.saved |= {prefix + name: tensor for name, tensor in part.saved.items()}
        whole.tokens |= {prefix + module: rows for module, rows in part.tokens.items()}
    return whole


def _checked(config: Config) -> Config:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise Error(f"its peft_type is {kind}, and only LORA is merged, which includes DoRA", remedy=_IN_PEFT)
    if not isinstance(config.get("modules_to_save") or [], list):
        raise Error(f"modules_to_save in its {_CONFIG} is not a list of names", remedy="Correct it.")
    for key, effect in _UNSUPPORTED.items():
        if config.get(key):
            raise Error(f"with {key}, the adapter {effect}, which ckport does not merge", remedy=_IN_PEFT)
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        raise Error(
            f"init_lora_weights is {start}, so it was trained on a base that PEFT had changed",
            remedy="Save it as a plain LoRA, with path_initial_model_for_weight_conversion. If the source is that "
            "changed base, set init_lora_weights to true.",
        )
    return config


def _sorted(tensors: dict[str, Tensor], config: Config, place: str) -> Adapter:
    adapter, modules = Adapter(place, config), dict[str, dict[str, Tensor]]()
    for stored, tensor in tensors.items():
        name = stored.removeprefix(_PREFIX)
        if lora := _LORA.fullmatch(name):
            roles, role = modules.setdefault(lora["module"], {}), lora["role"] + (lora["bias"] or "")
            if role in roles:
                raise Error(f"it has several adapters for '{lora['module']}'", remedy="Save one with save_pretrained.")
            roles[role] = tensor
        elif tokens := _TOKENS.fullmatch(name):
            adapter.tokens[_unwrapped(tokens["module"])] = _token_rows(tokens["module"], config), tensor
        else:
            adapter.saved[_WRAPPERS.sub("", name)] = tensor
    adapter.layers = [_layer(module, roles, config) for module, roles in modules.items()]
    if not adapter.layers:
        raise Error(f"it has no lora_A and lora_B, only {some(adapter.saved) or 'nothing'}", remedy=_IN_PEFT)
    return adapter


def _unwrapped(module: str) -> str:
    return _WRAPPERS.sub("", f"{module}.")[:-1]


def _layer(module: str, roles: dict[str, Tensor], config: Config) -> Layer:
    is_embedding = "embedding_A" in roles
    needed = ["embedding_A", "embedding_B"] if is_embedding else ["A", "B"]
    needed += ["magnitude_vector"] if config.get("use_dora") else []
    if missing := [role for role in needed if role not in roles]:
        raise Error(f"'{module}' has no lora_{missing[0]}", remedy="Save the adapter again.")
    if unused := sorted(roles.keys() - {*needed, "B.bias"}):
        raise Error(f"'{module}' has a lora_{unused[0]}, for which its {_CONFIG} has no use", remedy=_IN_PEFT)
    a, b = roles[needed[0]], roles[needed[1]]
    rank, alpha = _setting(config, "r", "rank_pattern", module), _setting(config, "lora_alpha", "alpha_pattern", module)
    if min(a.ndim, b.ndim) < 2 or not all(a.shape + b.shape):
        raise Error(
            f"'{module}' has the factors {a} and {b}, which are not matrices",
            remedy="If ZeRO-3 or FSDP saved it, gather the parameters before saving.",
        )
    if not all(dtypes.is_float(tensor.dtype) for tensor in roles.values()):
        raise Error(f"'{module}' has factors that are not floating-point: {some(roles.values())}", remedy=_IN_PEFT)
    if a.shape[0] != rank:
        raise Error(
            f"'{module}' has the rank {a.shape[0]}, and its {_CONFIG} says {rank}", remedy="Use its own config."
        )
    scaling = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Layer(_unwrapped(module), a, b, scaling, is_embedding, roles.get("B.bias"), roles.get("magnitude_vector"))


def _setting(config: Config, key: str, exceptions: str, module: str) -> float:
    """The value for a module: that of the first regular expression that matches the end of its name, if one does."""
    try:
        matching = (value for end, value in (config.get(exceptions) or {}).items() if _ends_in(module, end))
        value: Any = next(matching, config.get(key, 8))  # PEFT's default for both
    except (re.error, AttributeError) as error:
        raise Error(
            f"{exceptions} in its {_CONFIG} is not a table of regular expressions", remedy="Correct it."
        ) from error
    if type(value) not in (int, float) or not abs(value) < _LARGEST_FLOAT32:
        raise Error(f"{key} in its {_CONFIG} is {value!r:.40}, which is not a number", remedy="Correct it.")
    return value  # type: ignore[no-any-return]


def _ends_in(module: str, regex: str) -> bool:
    return re.match(rf"(.*\.)?({regex})$", module) is not None


def _token_rows(module: str, config: Config) -> list[int]:
    rows = config.get("trainable_token_indices")
    if isinstance(rows, dict):
        rows = next((each for end, each in rows.items() if module.endswith(end)), None)
    if not isinstance(rows, list) or any(type(row) is not int for row in rows):
        raise Error(f"its {_CONFIG} has no trainable_token_indices for '{module}'", remedy="Use its own config.")
    return rows

"""What a model's config says of its quantization, and the config without that."""

from collections.abc import Iterator
from typing import Any

from ckport import Checkpoint, Error

from ...model_config import CONFIG, QUANTIZATION_KEYS, Config, read_config, sections, stated_dtype, with_config
from .weights import Settings

#: From before transformers took the settings into config.json.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": None}
_METHODS = ("awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "mxfp4")


def _model_sections(config: Config) -> Iterator[Config]:
    """The config, and those of its parts, such as `text_config`."""
    return (section for prefix, section in sections(config) if not prefix or prefix.endswith("_config."))


def settings_of(ckpt: Checkpoint, config: Config, directory: str) -> Settings:
    """`directory` is that of a pipeline's component, with its slash, or empty."""
    found = (section.get(key) for section in _model_sections(config) for key in QUANTIZATION_KEYS)
    stated = [each for each in found if isinstance(each, dict)]
    for name, method in _OWN_FILES.items():
        if directory + name in ckpt.metadata.companions:
            stated.append({"quant_method": method, **read_config(ckpt, directory + name)})
    settings: Settings = next(filter(None, stated), {})
    method = method_of(settings)
    if settings and method not in _METHODS:
        is_bitsandbytes = "load_in_8bit" in settings
        scheme = method or ("bitsandbytes" if is_bitsandbytes else "a scheme that its config does not name")
        raise Error(
            f"it is quantized with {scheme}, and ckport dequantizes only {', '.join(_METHODS)}, GGUF and torch's own",
            remedy="Use the library that quantized it, or the original weights.",
        )
    if _rotates_activations(settings.get("transform_config")):
        raise Error(
            "its layers rotate their activations as they run, so its weights would be wrong in a plain model",
            remedy="Use the original weights.",
        )
    return settings


def _rotates_activations(transforms: Any) -> bool:
    """compressed-tensors says where each rotation applies. Only those at the weights are folded into them."""
    if isinstance(transforms, dict):
        location = transforms.get("location")
        is_online = isinstance(location, str) and not location.startswith("weight_")
        return is_online or any(map(_rotates_activations, transforms.values()))
    return isinstance(transforms, list) and any(map(_rotates_activations, transforms))


def method_of(settings: Settings) -> str:
    return str(settings.get("quant_method") or "").lower()


def plain_dtype(config: Config) -> str:
    """The dtype that the model had before it was quantized, as far as its config tells."""
    return next(filter(None, map(stated_dtype, _model_sections(config))), "float32")


def without_settings(ckpt: Checkpoint, directory: str) -> Checkpoint:
    config = read_config(ckpt, directory + CONFIG)
    for section in _model_sections(config):
        for key in QUANTIZATION_KEYS:
            section.pop(key, None)
    ckpt = with_config(ckpt, config, directory + CONFIG)
    own_files = {directory + name for name in _OWN_FILES}
    kept = {name: data for name, data in ckpt.metadata.companions.items() if name not in own_files}
    return ckpt.with_metadata(companions=kept)


def weight_settings(settings: Settings, key: str) -> list[Any]:
    """What each of compressed-tensors' groups of layers says of its weights under a key."""
    groups = settings.get("config_groups")
    if not isinstance(groups, dict):
        return []
    weights = [group.get("weights") for group in groups.values() if isinstance(group, dict)]
    return [each[key] for each in weights if isinstance(each, dict) and each.get(key) is not None]

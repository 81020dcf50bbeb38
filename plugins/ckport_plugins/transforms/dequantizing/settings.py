"""What a model's config says of its quantization, and the config without that."""

from collections.abc import Iterator
from typing import Any

from ckport import Checkpoint, Error

from ...model_config import CONFIG, read_config, with_config
from .weights import Settings

_KEYS = ("quantization_config", "compression_config", "quantization")  # the last is MLX's
#: From before transformers took the settings into config.json.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": None}
_METHODS = ("awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "mxfp4")
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The config, and those of its parts, such as `text_config`."""
    yield config
    yield from [
        value
        for key, value in config.items()
        if key.endswith("_config") and isinstance(value, dict) and key not in _KEYS
    ]


def settings_of(ckpt: Checkpoint, config: dict[str, Any], directory: str) -> Settings:
    """`directory` is that of a pipeline's component, with its slash, or empty."""
    stated = [section[key] for section in _sections(config) for key in _KEYS if isinstance(section.get(key), dict)]
    for name, method in _OWN_FILES.items():
        if (content := read_config(ckpt, directory + name)) is not None:
            stated.append({"quant_method": method, **content})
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


def stated_dtype(config: dict[str, Any]) -> str | None:
    stated = (section.get(key) for section in _sections(config) for key in ("dtype", "torch_dtype"))
    return next((dtype for dtype in stated if dtype in _FLOATS), None)


def without_settings(ckpt: Checkpoint, directory: str) -> Checkpoint:
    for name in _OWN_FILES:
        ckpt = with_config(ckpt, None, directory + name)
    config = read_config(ckpt, directory + CONFIG) or {}
    removed = [section.pop(key) for section in _sections(config) for key in _KEYS if key in section]
    return with_config(ckpt, config, directory + CONFIG) if removed else ckpt


def weight_settings(settings: Settings, key: str) -> list[Any]:
    """What each of compressed-tensors' groups of layers says of its weights under a key."""
    groups = settings.get("config_groups")
    weights = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    return [each[key] for each in weights if isinstance(each, dict) and each.get(key) is not None]

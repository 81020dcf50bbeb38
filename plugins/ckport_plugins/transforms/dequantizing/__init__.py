"""`dequantize`: each scheme finds its own weights, and this puts their values in place of their parts."""

import math
import re

from ckport import Checkpoint, Error, Leaf, Location, Path, Tensor, Transform, argument, dtypes, note, quote_path

from ...messages import listed
from ...model_config import CONFIG, Config, parse_config, read_config
from ..casting import cast, dtype_named
from .ggml import ggml
from .mxfp4 import mxfp4
from .packed import compressed_tensors, gptq_and_awq
from .scaled import scaled
from .settings import plain_dtype, settings_of, without_settings
from .torch_tensors import torch_tensors
from .weights import Scheme, Weight, beside, name_of

_SCHEMES: tuple[Scheme, ...] = (scaled, gptq_and_awq, compressed_tensors, mxfp4, ggml, torch_tensors)
#: For quantizing what flows between layers, which a plain model does not do.
_ACTIVATION_SCALE = re.compile(r"((\w+_)?activation|input|output|[qkv]|kv)_(scale(_ub)?|zero_point)|scale_input")
#: The parts of weights in other schemes: bitsandbytes, HQQ, NVFP4, quanto, EXL2, AQLM, sparse ones.
_FOREIGN = re.compile(r"absmax|SCB|W_q|weight_scale(_2|_inv)?|_data|q_weight|codebooks|bitmask")


def dequantize(dtype: str | None = None, *, config: Location | None = None) -> Transform:
    """Turn quantized weights into plain ones of DTYPE: by default that of config.json, or else float32.

    It knows FP8, MXFP4, GPTQ, AWQ, compressed-tensors, GGUF's blocks and torch's quantized tensors. The scales go, and
    so does the quantization_config. config=FILE names the config.json of weights that came without theirs.

    Example: -t 'dequantize bfloat16'
    """
    if dtype is not None and not dtypes.is_float(dtype_named(dtype)):
        raise Error(f"{dtype} is not a floating-point type", remedy="Choose bfloat16, float16 or float32.")

    def apply(ckpt: Checkpoint) -> Checkpoint:
        weights: list[Weight] = []
        plain: dict[Path, Tensor] = {}
        result = ckpt
        for directory, model in _models(ckpt).items():
            content = _read(config) if config else read_config(ckpt, directory + CONFIG)
            settings = settings_of(ckpt, content, directory)
            found = [weight for scheme in _SCHEMES for weight in scheme(model, settings)]
            if values := {weight.path: weight.values for weight in found if weight.values is not None}:
                plain |= cast(dtype or plain_dtype(content))(Checkpoint(values)).tensors
                result = without_settings(result, directory)
            weights += found
        leaves = _replaced(ckpt, [weight for weight in weights if weight.values is not None], plain)
        _check_the_rest(leaves, weights)
        return result.replace(_without_activation_scales(leaves))

    return apply


def _read(config: Location) -> Config:
    file = config / CONFIG if config.is_dir() else config
    return parse_config(file.data(), file)


def _models(ckpt: Checkpoint) -> dict[str, Checkpoint]:
    """Each model by the directory of its config.json. Only a pipeline has several."""
    parts: dict[str, dict[Path, Leaf]] = {}
    for path, leaf in ckpt.items():
        is_component = len(path) > 1 and f"{path[0]}/{CONFIG}" in ckpt.metadata.companions
        parts.setdefault(f"{path[0]}/" if is_component else "", {})[path] = leaf
    return {directory: Checkpoint(leaves) for directory, leaves in parts.items()}


def _replaced(ckpt: Checkpoint, weights: list[Weight], plain: dict[Path, Tensor]) -> dict[Path, Leaf]:
    """The leaves in their order, with each weight where its codes were."""
    by_first_part = {weight.parts[0]: weight for weight in weights}
    used = {part for weight in weights for part in weight.parts}
    leaves: dict[Path, Leaf] = {}
    for path, leaf in ckpt.items():
        if weight := by_first_part.get(path):
            for new, tensor in {weight.path: plain[weight.path], **weight.extras}.items():
                if new in leaves or (new in ckpt and new not in used):
                    raise Error(f"{quote_path(path)} would become {quote_path(new)}, which exists", remedy="Drop one.")
                leaves[new] = tensor
        elif path not in used:
            leaves[path] = leaf
    return leaves


def _check_the_rest(leaves: dict[Path, Leaf], weights: list[Weight]) -> None:
    if foreign := [path for path in leaves if _FOREIGN.fullmatch(name_of(path))]:
        raise Error(
            f"it has parts of weights in a scheme that ckport does not know, such as bitsandbytes: {listed(foreign)}",
            remedy="Use the library that quantized it, or the original weights.",
        )
    left = [weight.parts[0] for weight in weights if weight.values is None]
    if not weights:
        has_float8 = any(isinstance(leaf, Tensor) and leaf.dtype.startswith("float8") for leaf in leaves.values())
        casting = f"{argument('transforms', 'cast bfloat16')} widens float8 that has no scales."
        raise Error("it has no quantized weights", remedy=casting if has_float8 else "Leave this transform out.")
    if len(left) == len(weights):
        raise Error(f"the gguf package cannot dequantize the types of {listed(left)}", remedy="Try a newer gguf.")
    if left:
        note(f"These are still quantized, since the gguf package lacks their types: {listed(left)}.", loss=True)


def _without_activation_scales(leaves: dict[Path, Leaf]) -> dict[Path, Leaf]:
    def is_one_number(path: Path) -> bool:
        return isinstance(leaf := leaves.get(path), Tensor) and math.prod(leaf.shape) == 1

    def is_activation_scale(path: Path) -> bool:
        if name_of(path) in ("scale", "zero_point"):  # the output of one of torch's quantized layers
            return is_one_number(beside(path, "scale")) and is_one_number(beside(path, "zero_point"))
        is_for_experts = name_of(path).endswith("activation_scale")
        return _ACTIVATION_SCALE.fullmatch(name_of(path)) is not None and (is_for_experts or is_one_number(path))

    if scales := list(filter(is_activation_scale, leaves)):
        note(f"The scales for quantizing activations were left out too: {listed(scales)}.")
    dropped = set(scales)
    return {path: leaf for path, leaf in leaves.items() if path not in dropped}

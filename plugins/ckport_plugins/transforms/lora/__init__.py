"""`lora`: folding a PEFT adapter into its base. `adapter` reads it, `placing` finds its weights, `arithmetic` adds."""

from __future__ import annotations

import math

from ckport import Checkpoint, Context, Error, Path, Transform, note

from ...messages import at_path
from ..config_updates import follow_sizes
from . import arithmetic
from .adapter import Adapter, has_lora_names, open_adapter
from .placing import Model

__all__ = ["has_lora_names", "lora"]


def lora(adapter: str, *, scale: float = 1.0, at: Path = (), step: str | None = None, context: Context) -> Transform:
    """Merge a PEFT LoRA or DoRA ADAPTER into the weights, as merge_and_unload does.

    ADAPTER may also be what diffusers' save_lora_weights wrote.
    scale= multiplies the adapter's own alpha / rank. at= names the model, such as a pipeline's unet, if the source
    holds more than that; step= chooses a step of the adapter's run directory.

    Example: -t 'lora adapter scale=0.5'
    """
    if not math.isfinite(scale):
        raise Error("scale= must be a finite number.")
    opened = open_adapter(adapter, step, context)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        root = ckpt.find(at)
        base = ckpt.subtree(root)
        merged = follow_sizes(base, _merged(base, opened, scale))
        return ckpt.graft(root, merged).with_metadata(companions=merged.metadata.companions)

    return apply


def _merged(base: Checkpoint, adapter: Adapter, scale: float) -> Checkpoint:
    model = Model(base, adapter)
    for name, tensor in adapter.saved.items():
        model.load(name, tensor)
    for module, (rows, values) in adapter.tokens.items():
        weight = model.weight_of(module)
        with at_path(weight.path):
            weight.value = arithmetic.with_rows(weight.value, rows, values)
    for layer in adapter.layers:
        weight = model.weight_of(layer.module)
        with at_path(weight.path):
            factor = layer.scaling * scale
            weight.changes.append(arithmetic.low_rank(layer, weight.value, factor, model.is_transposed(layer)))
        if layer.bias is not None:
            bias = model.bias_of(layer.module)
            with at_path(bias.path):
                bias.changes.append(arithmetic.bias_change(layer.bias, bias.value, factor))
    if adapter.config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS") and model.has_new_tensors:
        note("The adapter brings a new head. Load the result with that task's class and number of labels.")
    return model.checkpoint()

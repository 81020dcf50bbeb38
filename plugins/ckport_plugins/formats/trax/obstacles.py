"""Why Trax may load a file that is sound, and still not go on training from it."""

from collections.abc import Iterator

from ckport import Checkpoint, Tensor

from ...trax_state import Layout
from .layouts import FLAT, PAIRS, SIDECARS, leaves


def obstacles(source: Checkpoint, was: Layout | None, result: Checkpoint, layout: Layout) -> Iterator[str]:
    """A sentence for each. `was` is the layout of the source, or None for bare weights."""
    if was is None:
        yield (
            "The tree was written as a model's weights, with no optimizer slots and no state. "
            "Trax cannot resume training from it; load only the weights."
        )
    elif was not in FLAT and was != layout:
        yield (
            f"Only the layout changed, from {was} to {layout}. Trax resumes from it only if its model still has the "
            "same layers, which a TransformerLM of 1.1 and of 1.2.4 has not."
        )
    elif was != layout and "shards" in (was, layout):
        yield (
            "Shards are the memory-efficient trainer's, which groups the optimizer's slots in a way of its own. "
            f"The slots were not regrouped, so Trax may not resume from layout={layout}."
        )
    elif was == "sidecars" and layout == "flat":
        yield (
            "Sidecars do not record which slots belong to which weight, and Trax before 1.3.8 needs that. "
            "It loads the weights, but cannot resume: it fails, or takes the wrong slots without an error."
        )
    if layout in FLAT and was is not None and ("step",) in result:
        yield from _of_flat_state(source, result)


def _of_flat_state(source: Checkpoint, result: Checkpoint) -> Iterator[str]:
    root = result.to_nodes()
    if root.get("input_signature") is None:
        yield (
            "The source has no input_signature, which Trax's Loop and Trainer take only from the file, so they cannot "
            "resume from it. Layer.init_from_file loads it, if you pass one."
        )
    if not {"slots", "slots_per_task"} & set(source.children()):
        yield "The source has no optimizer slots, so Trax cannot resume training where it stopped."
    stamp = root.get("version_timestamp")
    pickled_as_is = [root.get(key) for key in root if stamp != SIDECARS and (key != "flat_weights" or stamp != PAIRS)]
    if any(isinstance(leaf, Tensor) and leaf.dtype == "bfloat16" for leaf in leaves(pickled_as_is)):
        yield "Some bfloat16 arrays are pickled as such, which takes ml_dtypes to load. For an old JAX, cast them."

"""Fitting a checkpoint to the layout that Keras will expect of its file.

A *template* is a file that the same model has saved. It says where each of the model's names belongs, and has what no
path tells: the names of layers, their order, and perhaps the architecture.
"""

from collections.abc import Mapping

from ckport import Checkpoint, Error, Path, Tensor, argument, note
from ckport.text import some

from ..common.string_arrays import joined
from .files import Saved
from .hdf5 import Attributes, parent_groups
from .legacy import MODEL, legacy_groups, owner
from .names import model_names

WEIGHTS_SUFFIX = ".weights.h5"
_ARCHITECTURE = ("model_config", "training_config")


def with_file_names(ckpt: Checkpoint, template: Saved) -> Checkpoint:
    """The checkpoint under the template's paths, if it has rather the model's names."""
    names = {joined(path) for path in ckpt.tensors}
    if names <= template.datasets.keys():
        return ckpt
    places = {new: old for old, new in model_names(template).items()}
    if len(names & places.keys()) <= len(names & template.datasets.keys()):
        return ckpt

    def place(path: Path) -> Path:
        for depth in range(len(path), 0, -1):  # the strings of one dataset have further parts
            if (name := places.get(joined(path[:depth]))) is not None:
                return (*name.split("/"), *path[depth:])
        return path

    # The source's classes of dict mean nothing under other names.
    moved = ckpt.map_paths(place)
    sequences = {path: kind for path, kind in moved.kinds.items() if kind.is_sequence}
    return Checkpoint(moved, kinds=sequences, metadata=ckpt.metadata)


def plan_groups(ckpt: Checkpoint, file: str, template: Saved | None) -> dict[str, Attributes]:
    """The groups that Keras needs beside the datasets, with their attributes."""
    tensors = {joined(path): tensor for path, tensor in ckpt.tensors.items()}
    template = template or Saved({}, {"": {}})
    strays = [name for name in tensors if name.split("/")[-2:-1] != ["vars"]]
    if strays and file.endswith(WEIGHTS_SUFFIX):
        raise Error(
            f"Keras would not find {some(strays)}, since it looks for paths such as layers/dense/vars/0",
            remedy=f"Pass {argument('like')} a {WEIGHTS_SUFFIX} that the model has saved, and give the tensors the "
            f"names that it has with {argument('src_format', 'names=model')}. A plain .h5 has Keras 2's layout.",
        )
    if not strays:
        if tensors and not file.endswith(WEIGHTS_SUFFIX):
            note(f"Keras loads these paths only from a file whose name ends in {WEIGHTS_SUFFIX}.")
        return _without_dropped_layers(template, tensors)
    if unowned := [name for name in tensors if owner(name) is None]:
        note(f"Keras does not load {some(unowned)}, since it looks for weights in a group for each layer.")
    if half := [name for name, tensor in tensors.items() if tensor.dtype == "bfloat16" and owner(name)]:
        note(f"Keras loads bfloat16 only from a {WEIGHTS_SUFFIX}. Cast {some(half)} for it to load this file.")
    groups = legacy_groups(tensors, template.groups)
    groups[""] = _root_attributes(template, tensors) | groups.get("", {})
    return groups


def _without_dropped_layers(template: Saved, tensors: Mapping[str, Tensor]) -> dict[str, Attributes]:
    """The template's groups, but for those whose weights are all gone. Keras would expect an optimizer's there."""
    if "vars" not in template.groups and not tensors.keys() & template.datasets.keys():
        return {}
    gone = tuple(f"{group}/" for group in parent_groups(template.datasets) - parent_groups(tensors))
    return {name: attributes for name, attributes in template.groups.items() if not f"{name}/".startswith(gone)}


def _root_attributes(template: Saved, tensors: Mapping[str, Tensor]) -> Attributes:
    """A whole model stays one for as long as its weights fit its architecture."""

    def shapes(datasets: Mapping[str, object]) -> dict[str, object]:
        weights = {name: each for name, each in datasets.items() if name.startswith(f"{MODEL}/")}
        return {name: each.shape for name, each in weights.items() if isinstance(each, Tensor)}

    attributes = {key: value for key, value in template.groups[""].items() if key != "layer_names"}
    if "model_config" in attributes and shapes(template.datasets) != shapes(tensors):
        note("The model's architecture was left out, because the weights no longer fit it.", loss=True)
        return {key: value for key, value in attributes.items() if key not in _ARCHITECTURE}
    return attributes

"""The layout of Keras 2's `.h5`, which transformers' `tf_model.h5` has too.

The root, or `model_weights` in a whole model, has a group for each top layer, and lists them in `layer_names`. Each
lists its datasets in `weight_names`. By default, Keras loads both in that order and ignores the names.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from ckport import argument, note

from .hdf5 import Attributes

MODEL, OPTIMIZER, TOP_LEVEL = "model_weights", "optimizer_weights", "top_level_model_weights"
_LISTS = ("layer_names", "weight_names")
_MOST_NAMES = 4000  # in one attribute, which has 64 kB for references of 16 bytes
#: Without a version, Keras takes the weights for those of Keras 1, and rearranges some.
_WRITER: Attributes = {"backend": "tensorflow", "keras_version": "2.15.0"}
_USUAL_ORDER = ("depthwise_kernel", "pointwise_kernel", "kernel", "weight", "recurrent_kernel", "bias", "gamma", "beta")
_NOT_TRAINED = ("moving_mean", "moving_variance")


def owner(name: str) -> tuple[str, str] | None:
    """The group that lists a dataset, and the name that it has there; None if it is in no layer."""
    parts = name.split("/")
    depth = 2 if parts[0] == MODEL else 1
    return ("/".join(parts[:depth]), "/".join(parts[depth:])) if len(parts) > depth else None


def legacy_groups(datasets: Iterable[str], template: Mapping[str, Attributes]) -> dict[str, Attributes]:
    """The groups and attributes by which Keras finds the datasets, in the order of the `template`'s where it can."""
    weights: defaultdict[str, list[str]] = defaultdict(list)
    for group, weight in filter(None, map(owner, datasets)):
        weights[group].append(weight)
    home = MODEL if any(group.startswith(f"{MODEL}/") for group in weights) else ""
    inside = f"{home}/" if home else ""
    groups, is_guessed = dict[str, Attributes](), False
    # A layer without weights keeps its place, as Keras gives it one.
    known = [inside + name for name in template.get(home, {}).get("layer_names", ())]
    kept = [group for group in known if group in weights or not template.get(group, {}).get("weight_names")]
    for group in dict.fromkeys([*kept, *weights]):
        order = {name: index for index, name in enumerate(template.get(group, {}).get("weight_names", ()))}
        if order.keys() >= set(weights[group]):
            groups[group] = _listing("weight_names", sorted(weights[group], key=order.__getitem__))
        else:
            groups[group], is_guessed = _listing("weight_names", _in_usual_order(weights[group])), True
    if is_guessed:
        note(
            "The layers are listed in the checkpoint's order. transformers goes by their names, but Keras's "
            f"load_weights by their order, which {argument('like')} takes from a file that the model has saved."
        )
    layers = [group.removeprefix(inside) for group in groups if group.startswith(inside) and group != OPTIMIZER]
    described = {key: value for key, value in template.get(home, {}).items() if key not in _LISTS}
    groups[home] = _WRITER | described | _listing("layer_names", [name for name in layers if name != TOP_LEVEL])
    return groups


def _in_usual_order(names: list[str]) -> list[str]:
    """Scopes keep their order. In each, a kernel comes before its bias, and statistics come after all else."""
    scopes = {scope: index for index, scope in enumerate(dict.fromkeys(name.rpartition("/")[0] for name in names))}
    ranks = {variable: index for index, variable in enumerate((*_USUAL_ORDER, *_NOT_TRAINED))}

    def position(name: str) -> tuple[bool, int, int]:
        scope, _, variable = name.removesuffix(":0").rpartition("/")
        return variable in _NOT_TRAINED, scopes[scope], ranks.get(variable, len(ranks))

    return sorted(names, key=position)


def _listing(key: str, names: list[str]) -> Attributes:
    if len(names) <= _MOST_NAMES:
        return {key: names}
    starts = range(0, len(names), _MOST_NAMES)
    return {f"{key}{number}": names[start : start + _MOST_NAMES] for number, start in enumerate(starts)}

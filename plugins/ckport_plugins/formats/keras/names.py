"""The names that a model's author sees: each layer's inside that of the layer which holds it, and then the variable's.

Keras 3 saves a layer's variables as `vars/0` and so on, in a group that is named after the attribute which holds the
layer, or, inside a list such as `layers`, after its class. The layer's own name is an attribute of `vars`, or else only
in an archive's config. Keras 2 names a group after each top layer, and saves its variables under their full names.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckport import check_limit, note
from ckport.text import some

from ..common.json_file import parse_json
from .files import Saved
from .hdf5 import parent_groups
from .legacy import OPTIMIZER, TOP_LEVEL, owner
from .variables import SUBLAYERS, likely_kind, variable_names

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")  # the second is Keras 2.13's


def model_names(saved: Saved) -> dict[str, str]:
    """For each dataset, the name that the author sees. No two are alike."""
    is_legacy = any("layer_names" in attributes for attributes in saved.groups.values())
    names = _legacy_names(saved) if is_legacy else dict(_Naming(saved).run())
    return _without_clashes({name: names.get(name, name) for name in saved.datasets})


def _without_clashes(names: dict[str, str]) -> dict[str, str]:
    """Datasets whose new names would clash keep those that they have in the file."""
    while True:
        uses = Counter(names.values())
        parents = parent_groups(uses)
        taken = [name for name, count in uses.items() if count > 1 or name in parents]
        if not taken:
            return names
        inside = tuple(f"{name}/" for name in taken)
        names = {old: old if f"{new}/".startswith(inside) else new for old, new in names.items()}


def _legacy_names(saved: Saved) -> dict[str, str]:
    weights: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)  # the parts of each one's name, by its layer
    for name in saved.datasets:
        if (found := owner(name)) is not None:
            group, weight = found
            weights[group.rpartition("/")[2]][name] = (weight.removesuffix(":0") or weight).split("/")
    names = {}
    for layer, own in weights.items():
        prefix = {OPTIMIZER: ["optimizer"], TOP_LEVEL: []}.get(layer, [layer])
        # TensorFlow numbers a scope that has been used before.
        scopes = {parts[0] if len(parts) > 1 else "" for parts in own.values()}
        is_renumbered = len(scopes) == 1 and re.fullmatch(rf"{re.escape(layer)}_\d+", min(scopes))
        for name, parts in own.items():
            start = parts.index(layer) + 1 if layer in parts[:-1] else 1 if is_renumbered else 0
            names[name] = "/".join(prefix + parts[start:])
    return names


@dataclass(frozen=True)
class _Layer:
    group: str  # its path in the file, with a slash at the end unless it is the root
    name: str = ""
    kind: str | None = None  # its class in snake case, if that is known to be one of Keras's own
    config: Mapping[str, Any] = field(default_factory=dict)


class _Naming:
    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self._guessed: list[str] = []  # the layers whose class the file does not give
        self._members: defaultdict[str, dict[str, None]] = defaultdict(dict)  # of each group that has weights
        for name in saved.datasets:
            group = ""
            for part in name.split("/"):
                self._members[group][part] = None
                group += f"{part}/"

    def run(self) -> Iterator[tuple[str, str]]:
        model: Any = None
        if (text := self._saved.config) is not None:
            check_limit("header", text.size, "bytes in config.json")
            model = parse_json(text.read(), "config.json")
        yield from self._names(_Layer("", config=model["config"] if _is_serialized(model) else {}), "")
        if self._guessed:
            note(
                f"The file does not give the classes of {some(self._guessed)}, so their variables have the names "
                "that Keras's own layers give to those shapes."
            )

    def _names(self, layer: _Layer, scope: str) -> Iterator[tuple[str, str]]:
        own = self._variables(layer) if layer.group else {}  # the model's own stay under `vars`
        yield from ((name, scope + new) for name, new in own.items())
        uses = Counter(own.values())
        for child in self._sublayers(layer):
            uses[child.name] += 1
            name = child.name if uses[child.name] == 1 else f"{child.name}#{uses[child.name]}"
            yield from self._names(child, f"{scope}{name}/")

    def _variables(self, layer: _Layer) -> dict[str, str]:
        group = f"{layer.group}vars/"
        keys = list(self._members.get(group, ()))
        if keys != [str(index) for index in range(len(keys))]:  # a layer may choose keys of its own
            return {group + key: key for key in keys}
        variables = [self._saved.datasets.get(group + key) for key in keys]
        names = variable_names(layer.kind, layer.config, variables)
        if layer.kind is None and list(self._members[layer.group]) == ["vars"]:
            names = variable_names(likely_kind(_without_number(layer.name), variables), {}, variables)
            if names != keys:
                self._guessed.append(layer.name)
        return {group + key: name for key, name in zip(keys, names, strict=True)}

    def _sublayers(self, parent: _Layer) -> Iterator[_Layer]:
        by_place, by_name = _serialized_layers(parent.config)
        for group, is_listed in self._layer_groups(parent.group, is_list=False):
            place = group.removeprefix(parent.group).rstrip("/")
            key, name = place.rpartition("/")[2], self._stated_name(group)
            if place == "optimizer":
                yield _Layer(group, place)
            elif (described := by_name.get(name) if name else by_place.get(place)) is not None:
                is_builtin = str(described.get("module")).startswith(("keras", "tf_keras"))
                kind = _snake_case(described["class_name"]) if is_builtin else "custom"
                yield _Layer(group, _as_part(described["config"].get("name")) or key, kind, described["config"])
            elif is_listed:
                yield _Layer(group, name or key, _without_number(key))
            else:
                yield _Layer(group, name or key, SUBLAYERS.get(parent.kind or "", {}).get(key))

    def _layer_groups(self, group: str, *, is_list: bool) -> Iterator[tuple[str, bool]]:
        """The groups of the layers directly inside one, each with whether it is in a list."""
        for key in self._members.get(group, ()):
            if key == "vars" or (inner := f"{group}{key}/") not in self._members:
                continue
            if self._is_list(inner, key):
                yield from self._layer_groups(inner, is_list=True)
            else:
                yield inner, is_list

    def _is_list(self, group: str, key: str) -> bool:
        """Keras gives every layer a group `vars`, even an empty one. A file from elsewhere has only the full ones."""
        groups = self._saved.groups
        return f"{group}vars" not in groups and ("vars" in groups or key in _LAYER_LISTS)

    def _stated_name(self, group: str) -> str | None:
        return _as_part(self._saved.groups.get(f"{group}vars", {}).get("name"))


def _serialized_layers(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The layers that a config describes, by where Keras saves them and by their names."""
    by_place = {key: value for key, value in config.items() if _is_serialized(value)}
    if "merge_mode" in config and "layer" in by_place:  # Bidirectional saves two copies of its layer
        for direction in ("forward", "backward"):
            layer = by_place.get(f"{direction}_layer", by_place["layer"])
            copy = f"{direction}_{str(layer['config'].get('name')).removeprefix('forward_').removeprefix('backward_')}"
            by_place[f"{direction}_layer"] = layer | {"config": layer["config"] | {"name": copy}}
    listed, uses = config.get("layers"), Counter[str]()
    for layer in filter(_is_serialized, listed if isinstance(listed, list) else ()):
        kind = _snake_case(layer["class_name"])
        key = f"{kind}_{uses[kind]}" if uses[kind] else kind
        by_place |= {f"{holder}/{key}": layer for holder in _LAYER_LISTS}
        uses[kind] += 1
    return by_place, {name: layer for layer in by_place.values() if (name := _as_part(layer["config"].get("name")))}


def _is_serialized(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get("class_name")) is str and type(value.get("config")) is dict


def _as_part(name: object) -> str | None:
    return name.replace("/", "_") if isinstance(name, str) else None


def _without_number(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _snake_case(name: str) -> str:
    """As Keras spells a class: `Conv2DTranspose` is `conv2d_transpose`, and `PReLU` is `p_re_lu`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()

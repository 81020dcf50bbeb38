"""A tensor's name in its model, whichever framework spelt it, and the pairing of one model's names with another's."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

from ckport import Checkpoint, Empty, Error, Path, Tensor, argument, quote_path

#: The modules from the outermost in, and then the tensor: no collection, wrapper or box.
Name = tuple[str, ...]
Names = dict[Name, Path]


@dataclass(frozen=True)
class Model:
    """Tensors by their names. Several may be parts of the one at a path."""

    tensors: Mapping[Name, Tensor]
    paths: Mapping[Name, Path]

    @classmethod
    def of(cls, ckpt: Checkpoint, names: Names) -> "Model":
        return cls({name: ckpt.tensors[path] for name, path in names.items()}, names)


_BOXED = ("kernel", "embedding", "scale", "bias", "mean", "var")
_TRAINING = ("step", "opt_state")


def torch_names(ckpt: Checkpoint) -> Names:
    """The names in a state_dict, without the prefixes of torch.compile and DataParallel."""
    parts = {path: ".".join(map(str, path)).split(".") for path in ckpt.tensors}
    names = {path: tuple(part for part in each if part != "_orig_mod") for path, each in parts.items()}
    while names and all(name[:1] == ("module",) and name[1:] for name in names.values()):
        names = {path: name[1:] for path, name in names.items()}
    return _inverted(names)


def has_collections(ckpt: Checkpoint) -> bool:
    """Whether the top level is Linen's: params, batch_stats and so on."""
    return bool(ckpt.children(("params",)))


def flax_names(ckpt: Checkpoint, *, collections: bool) -> Names:
    """The names in Linen variables, bare parameters or an NNX state. A train state's optimizer is passed over."""
    paths = [path for path in ckpt.tensors if not collections or (len(path) > 1 and path[0] not in _TRAINING)]
    all_boxed = all(path[-1:] == ("value",) for path in paths)
    names = {}
    for path in paths:
        name = tuple(map(str, path[1:] if collections else path))
        is_boxed = len(name) > 1 and name[-1] == "value" and (all_boxed or name[-2] in _BOXED)
        names[path] = name[:-1] if is_boxed else name
    return _inverted(names)


def require_model(ckpt: Checkpoint, names: Names, *transforms: str) -> None:
    """Refuse a checkpoint that holds more than a model's tensors, since the rest would be lost or mistaken."""
    named = {path for path in names.values() if path}
    for path, leaf in ckpt.items():
        if path not in named and leaf is not None and type(leaf) is not Empty:
            ways = " or ".join(argument("transforms", spec) for spec in transforms)
            raise Error(
                f"{quote_path(path)} is not a tensor of a model", remedy=f"Take the model out first, as with {ways}."
            )


def is_statistic(name: Name, names: Container[Name]) -> bool:
    """Whether this is the running mean or variance of a Flax BatchNorm."""
    return name[-1] in ("mean", "var") and (*name[:-1], "mean") in names and (*name[:-1], "var") in names


def pair(ours: Iterable[Name], theirs: Mapping[Name, Name]) -> dict[Name, Name]:
    """The name in `theirs` for each of `ours` that has exactly one. `theirs` maps its names to what is compared."""
    pairs: dict[Name, Name] = {}
    ours, theirs = list(ours), dict(theirs)
    spellings: tuple[Callable[[Name], object], ...] = (tuple, _joined, _unwrapped)
    for spell in spellings:
        left = {name: spell(name) for name in ours if name not in pairs}
        right = {name: spell(alias) for name, alias in theirs.items()}
        counts = Counter(left.values()), Counter(right.values())
        found = {text: name for name, text in right.items() if counts[0][text] == counts[1][text] == 1}
        for name, text in left.items():
            if text in found:
                pairs[name] = found[text]
                del theirs[found[text]]
    return pairs


def _joined(name: Name) -> str:
    """Linen calls the members of a list `blocks_0`, where the others have `blocks.0`."""
    return "_".join(name)


def _unwrapped(name: Name) -> str:
    """A Sequential of Flax's keeps its members under `layers`, and a DataParallel its one under `module`."""
    return re.sub(r"(?<![^_])layers_(?=\d)", "", _joined(tuple(part for part in name if part != "module")))


def assemble(ckpt: Checkpoint, placed: Iterable[tuple[Path, Tensor]], like: Checkpoint | None) -> Checkpoint:
    """The tensors at their new paths, in the template's order."""
    leaves: dict[Path, Tensor] = {}
    for path, tensor in placed:
        if path in leaves:
            raise Error(f"two tensors would become {quote_path(path)}", remedy="Rename one of them first.")
        leaves[path] = tensor
    return Checkpoint({path: leaves[path] for path in like or () if path in leaves} | leaves, metadata=ckpt.metadata)


def _inverted(names: Mapping[Path, Name]) -> Names:
    paths: Names = {}
    for path, name in names.items():
        if paths.setdefault(name, path) != path:
            raise Error(
                f"{quote_path(paths[name])} and {quote_path(path)} name one tensor", remedy="Rename or drop one."
            )
    return paths

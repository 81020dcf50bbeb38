"""Arrays of byte strings, such as a vocabulary, in formats with flat names.

One opens as nested lists, so its writer is given each string under a name of its own, as in `words/0`.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from ckport import Checkpoint, Path, Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Strings:
    shape: Shape
    values: list[bytes]  # in C order


def joined(path: Path) -> str:
    return "/".join(map(str, path))


def string_shapes(ckpt: Checkpoint) -> dict[str, Shape]:
    """The shape of each nest of lists that is an array: it has only strings, and is not ragged."""
    if bytes not in map(type, ckpt.values()):
        return {}
    members: defaultdict[Path, list[Path]] = defaultdict(list)  # by the outermost list that they are in
    for path in ckpt:
        depth = len(path)
        while depth > 1 and (kind := ckpt.kinds.get(path[: depth - 1])) is not None and kind.base == "list":
            depth -= 1
        if depth < len(path):
            members[path[:depth]].append(path)
    shapes = {}
    for top, paths in members.items():
        if all(type(ckpt[path]) is bytes and len(path) == len(paths[0]) for path in paths):
            shape = tuple(int(max(indices)) + 1 for indices in zip(*(path[len(top) :] for path in paths), strict=True))
            if math.prod(shape) == len(paths):
                shapes[joined(top)] = shape
    return shapes


def with_string_arrays(flat: Checkpoint, shapes: Mapping[str, Shape]) -> dict[str, Tensor | Strings]:
    """The leaves by name, with each array of strings as one."""
    leaves: dict[str, Any] = {joined(path): leaf for path, leaf in flat.items() if path}
    for name, shape in shapes.items():
        names = [joined((name, *index)) for index in product(*map(range, shape))]
        if name not in leaves and all(each in leaves for each in names):
            leaves[name] = Strings(shape, [leaves.pop(each) for each in names])
    return {name: Strings((), [leaf]) if type(leaf) is bytes else leaf for name, leaf in leaves.items()}

"""What several transforms need: choosing tensors, keeping the types of keys, and working on nested nodes."""

from collections.abc import Callable, Sequence
from typing import Any

from ckport import Checkpoint, Error, Node, Path, Pattern, Tensor


def chosen(ckpt: Checkpoint, patterns: Sequence[Pattern], optional: bool) -> list[Path]:
    """The tensors that the patterns select, or all. Unless `optional`, each pattern must select one."""
    if not patterns:
        return list(ckpt.tensors)
    paths = [path for path in ckpt.match(*patterns, optional=optional) if path in ckpt.tensors]
    for pattern in () if optional else patterns:
        if not any(map(pattern.among(paths).matches, paths)):
            raise Error(f"'{pattern.text}' matches no tensor, only plain values or empty containers.")
    return paths


def is_named(path: Path, patterns: Sequence[Pattern]) -> bool:
    """Whether a pattern spells out this leaf's own name, and does not merely sweep it up with its neighbours."""
    pieces = tuple(piece for part in path for piece in str(part).split("/"))  # a name may have slashes of its own
    return any(
        pattern.matches(each)
        and not pattern.matches(each[:-1])
        and pattern.text.removesuffix("/").rpartition("/")[2].strip("*")
        for pattern in patterns
        for each in (path, pieces)
    )


def independent(tensor: Tensor) -> Tensor:
    """The same bytes, tied to nothing."""
    return tensor.reshape(tensor.shape)


def stacked(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Tensors of one dtype and shape, along a new axis."""
    shape = tensors[0].shape
    if not -len(shape) - 1 <= axis <= len(shape):
        raise Error(f"a stack of {tensors[0]} has no axis {axis}.")
    axis %= len(shape) + 1
    return Tensor.concat([tensor.reshape((*shape[:axis], 1, *shape[axis:])) for tensor in tensors], axis)


def member(tensor: Tensor, position: int, axis: int = 0) -> Tensor:
    """One element along an axis, without that axis."""
    axis = checked_axis(tensor, axis)
    if not -tensor.shape[axis] <= position < tensor.shape[axis]:
        raise Error(f"axis {axis} of {tensor} has no element {position}", remedy="They count from 0.")
    position %= tensor.shape[axis]
    return tensor.slice(axis, position, position + 1).reshape(tensor.shape[:axis] + tensor.shape[axis + 1 :])


def checked_axis(tensor: Tensor, axis: int) -> int:
    """`axis`, counted from the front."""
    if not -len(tensor.shape) <= axis < len(tensor.shape):
        raise Error(f"{tensor} has no axis {axis}", remedy="Add a pattern that leaves it out.")
    return axis % len(tensor.shape)


def is_number(part: object) -> bool:
    """Whether a key is an int, or the text of one."""
    return isinstance(part, int) or (isinstance(part, str) and part.isdecimal() and part == str(int(part)))


def retyped(new: Path, old: Path) -> Path:
    """A path that was parsed from the changed text of `old`, with int keys where `old` has them."""
    before = [part for part in old if is_number(part)]
    places = [index for index, part in enumerate(new) if is_number(part)]
    if len(before) == len(places):
        ints = {index for index, part in zip(places, before, strict=True) if isinstance(part, int)}
    else:
        ints = {index for index in places if int(new[index]) in before}
    return tuple(int(part) if index in ints else part for index, part in enumerate(new))


def located(ckpt: Checkpoint, path: Path) -> Path:
    """Like `Checkpoint.find`, for a path that need not exist: a number among int keys is an int."""
    found: Path = ()
    for part in path:
        if is_number(part) and not exists(ckpt, (*found, part)):
            counts = exists(ckpt, (*found, int(part))) or any(isinstance(key, int) for key in ckpt.children(found))
            part = int(part) if counts else str(part)
        found = (*found, part)
    return found


def exists(ckpt: Checkpoint, path: Path) -> bool:
    """Whether there is a leaf or a container at exactly this path."""
    return path in ckpt or bool(ckpt.children(path))


def from_nodes(tree: Any, original: Checkpoint) -> Checkpoint:
    """A checkpoint of nested nodes with the metadata of `original`. A kind that no longer fits becomes a dict."""
    made = Checkpoint.from_tree(tree, metadata=original.metadata)
    return made.replace(made)


def map_nodes(ckpt: Checkpoint, change: Callable[[Any], Any], at: Path = ()) -> Checkpoint:
    """`change` of the nested nodes at a path."""
    root = ckpt.find(at)
    return ckpt.graft(root, from_nodes(change(ckpt.subtree(root).to_nodes()), ckpt))


def children(value: object) -> Node:
    """A container's children; a leaf has none."""
    return value if isinstance(value, Node) else Node()

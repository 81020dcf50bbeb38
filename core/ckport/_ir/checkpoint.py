"""The checkpoint: an immutable, ordered, flat mapping from paths to leaves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from .data import Data
from .errors import Error
from .matching import Matcher
from .paths import Part, Path, Pattern, parse_path, path_text, quote_path, untyped
from .tensor import Tensor
from .text import some
from .tree import DICT, LEAVES, Empty, Flattener, Kind, Leaf, Node

if TYPE_CHECKING:
    from .._io.location import Location


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """What a checkpoint carries beside its tree."""

    source: Location | None = None  # where it was read from
    format: str | None = None
    layout: str | None = None  # the variant that was read, so that the same format can write it back
    step: int | float | None = None
    attributes: Mapping[str, str] = field(default_factory=dict)  # text stored inside the file
    #: Typed values that the file keeps beside its tree: plain values, tensors, and lists and dicts of them.
    properties: Mapping[str, Any] = field(default_factory=dict)
    companions: Mapping[str, Data] = field(default_factory=dict)  # files that belong beside it, by name
    details: Mapping[str, Any] = field(default_factory=dict)  # facts for `inspect`; never written
    record: str | None = None  # the structure record, between the core and a format that stores it
    #: For a writer, with ties=once: the name that holds each tied tensor that it is not given.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: Set by a reader that has opened only a piece of a checkpoint: a sentence on what is not here.
    partial: str | None = None


class Checkpoint(Mapping[Path, Leaf]):
    """Leaves by path, with the kinds of their containers in a side table that every method keeps right.

    >>> ckpt = Checkpoint.from_tree({"layers": [{"rate": 0.5}, ()], "step": 3})
    >>> list(ckpt)
    [('layers', 0, 'rate'), ('layers', 1), ('step',)]
    >>> ckpt.subtree("layers").to_tree()
    [{'rate': 0.5}, ()]
    """

    def __init__(
        self, leaves: Mapping[Any, Leaf], *, kinds: Mapping[Path, Kind] | None = None, metadata: Metadata | None = None
    ) -> None:
        self._leaves: dict[Path, Leaf] = dict(leaves) or {(): Empty()}
        self.metadata = metadata or Metadata()
        self._release: Callable[[], None] | None = None
        for path in self._leaves:
            if type(path) is not tuple:
                raise Error(f"a path is a tuple of str and int, not {path!r}.")
        if not LEAVES.issuperset(map(type, self._leaves.values())):
            made: dict[int, Leaf] = {}  # one array at two paths is a tie
            for path, value in list(self._leaves.items()):
                is_array = type(value).__name__ == "ndarray"
                leaf = _as_leaf(value, path)
                self._leaves[path] = made.setdefault(id(value), leaf) if is_array else leaf
        children = self._children
        for path in children.keys() & self._leaves.keys():
            raise Error(f"{quote_path(path)} would be both a leaf and a parent", remedy="Rename or drop one of them.")
        # A kind that no longer fits, such as a list with a hole, becomes a dict.
        self._kinds = {p: kind for p, kind in (kinds or {}).items() if p in children and kind.fits(children[p])}

    @classmethod
    def from_tree(
        cls, tree: Any, *, expand: Callable[[Any], Any] | None = None, metadata: Metadata | None = None
    ) -> Checkpoint:
        """Flatten nested containers, `Node`s, NumPy arrays, `Tensor`s and plain values.

        `expand` is asked first about any other object, and gives what stands for it, or `NotImplemented`.
        """
        flat = Flattener(expand)
        flat.walk(tree, ())
        return cls.unchecked(flat.leaves, flat.kinds, metadata or Metadata())

    @classmethod
    def unchecked(
        cls,
        leaves: dict[Path, Leaf],
        kinds: dict[Path, Kind],
        metadata: Metadata,
        release: Callable[[], None] | None = None,
    ) -> Checkpoint:
        """For the core: from parts that are known to fit. `release` is what `close` calls."""
        made = cls.__new__(cls)
        vars(made).update(_leaves=leaves, _kinds=kinds, metadata=metadata, _release=release)
        return made

    def to_nodes(self) -> Any:
        """The tree with a `Node` for each container, empty ones too, so that a writer sees their kinds."""

        def build(path: Path) -> Any:
            if path in self._leaves:
                leaf = self._leaves[path]
                return Node(leaf.kind) if type(leaf) is Empty else leaf
            return Node(self._kinds.get(path, DICT), [(key, build((*path, key))) for key in self.children(path)])

        return build(())

    def to_tree(self, convert: Callable[[Tensor], Any] = lambda tensor: tensor) -> Any:
        """Nested dicts, lists, tuples and sets, with `convert` of each tensor. A named class becomes a dict."""

        def plain(value: Any) -> Any:
            if type(value) is not Node:
                return convert(value) if type(value) is Tensor else value
            if value.kind.is_sequence:
                items = [plain(child) for child in value.values()]
                with suppress(TypeError):  # a set of arrays stays a list
                    return {"list": list, "tuple": tuple, "set": set}[value.kind.base](items)
                return items
            return {key: plain(child) for key, child in value.items()}

        return plain(self.to_nodes())

    # Looking

    @cached_property
    def tensors(self) -> Mapping[Path, Tensor]:
        """The leaves that are tensors."""
        return MappingProxyType({path: leaf for path, leaf in self._leaves.items() if type(leaf) is Tensor})

    @property
    def kinds(self) -> Mapping[Path, Kind]:
        """The kind of each container that is neither empty nor a plain dict."""
        return MappingProxyType(self._kinds)

    @cached_property
    def _children(self) -> dict[Path, list[Part]]:
        children: dict[Path, list[Part]] = {}
        for path in self._leaves:
            while path:
                key, path = path[-1], path[:-1]
                if path in children:
                    children[path].append(key)
                    break
                children[path] = [key]
        return children

    def children(self, path: Path = ()) -> list[Part]:
        """The keys of the container at `path`, in order; none for a leaf or a path that is not there."""
        keys, kind = self._children.get(path, []), self._kinds.get(path, DICT)
        return list(range(len(keys)) if kind.is_sequence else kind.fields or keys)

    def find(self, path: Path | str) -> Path:
        """The leaf or container that `path` names, where "0" also names 0. Raises `Error` if there is none."""
        found: Path = ()
        for part in parse_path(path.removesuffix("/")) if isinstance(path, str) else path:
            if (*found, part) not in self._leaves and (*found, part) not in self._children:
                part = self._child_like(found, part)
            found = (*found, part)
        return found

    def _child_like(self, parent: Path, part: Part) -> Part:
        keys = {untyped((key,)): key for key in self._children.get(parent, ())}
        if untyped((part,)) in keys:
            return keys[untyped((part,))]
        names = [name for (name,) in keys]
        if (close := Matcher(names).nearest(str(part))) is not None:
            remedy = f"Did you mean {quote_path((*parent, close))}?"
        else:
            remedy = f"It has {some(names, 8)}." if names else "It is a leaf."
        raise Error(f"{quote_path(parent)} has no {str(part)!r}", remedy=remedy)

    def match(self, *patterns: Pattern | str, optional: bool = False) -> list[Path]:
        """The leaves that any pattern selects, in order. Unless `optional`, each pattern must select something."""
        chosen: set[Path] = set()
        for pattern in (Pattern(each) if isinstance(each, str) else each for each in patterns):
            selected = [path for path in self._leaves if pattern.matches(path)]
            if not selected and not optional:
                close = Matcher(map(path_text, (*self._children, *self._leaves))).nearest(pattern.text)
                hint = f"Did you mean '{close}'?" if close else f"Paths include {some(map(path_text, self), 3)}."
                raise Error(f"no path matches '{pattern.text}'", remedy=hint)
            chosen.update(selected)
        return [path for path in self._leaves if path in chosen]

    # Making a new one

    def replace(self, leaves: Mapping[Path, Leaf]) -> Checkpoint:
        """A checkpoint of exactly these leaves, with this one's metadata and the kinds that still fit."""
        return Checkpoint(leaves, kinds=self._kinds, metadata=self.metadata)

    def with_metadata(self, **changes: Any) -> Checkpoint:
        """The same tree, with some fields of `Metadata` changed."""
        return self.unchecked(self._leaves, self._kinds, dataclasses.replace(self.metadata, **changes))

    def subtree(self, path: Path | str) -> Checkpoint:
        """What lies at `path`, as the root."""
        root = self.find(path)
        depth = len(root)
        leaves = {path[depth:]: leaf for path, leaf in self._leaves.items() if path[:depth] == root}
        kinds = {path[depth:]: kind for path, kind in self._kinds.items() if path[:depth] == root}
        return self.unchecked(leaves, kinds, self.metadata)

    def graft(self, path: Path, branch: Checkpoint) -> Checkpoint:
        """`branch`, with its kinds, in place of whatever is at `path`, or after the rest if nothing is."""
        depth = len(path)
        grafted = {(*path, *inner): leaf for inner, leaf in branch.items()}
        leaves: dict[Path, Leaf] = {}
        kinds = {old: kind for old, kind in self._kinds.items() if old[:depth] != path}
        for old, leaf in self._leaves.items():
            if old[:depth] == path:
                leaves.update(grafted)
                grafted = {}
            elif type(leaf) is Empty and path[: len(old)] == old:
                kinds[old] = leaf.kind
            else:
                leaves[old] = leaf
        kinds.update({(*path, *inner): kind for inner, kind in branch.kinds.items()})
        return Checkpoint(leaves | grafted, kinds=kinds, metadata=self.metadata)

    def map_paths(self, rename: Callable[[Path], Path | None]) -> Checkpoint:
        """Each leaf at `rename` of its path, or left out for None. Two paths that become one are an error."""
        leaves: dict[Path, Leaf] = {}
        origins: dict[Path, Path] = {}
        kinds: dict[Path, Kind] = {}
        for old, leaf in self._leaves.items():
            new = rename(old)
            if new is None:
                continue
            if origins.setdefault(new, old) != old:
                raise Error(f"{quote_path(origins[new])} and {quote_path(old)} would both become {quote_path(new)}.")
            leaves[new] = leaf
            for before, after in _same_containers(old, new) if self._kinds else ():
                if before in self._kinds:
                    kinds.setdefault(after, self._kinds[before])
        return Checkpoint(leaves, kinds=kinds, metadata=self.metadata)

    def map_tensors(self, change: Callable[[Tensor], Tensor], paths: Iterable[Path] | None = None) -> Checkpoint:
        """`change` of the tensors at `paths`, or of all. It is called once for a tie, which stays one."""
        leaves = dict(self._leaves)
        changed: dict[Tensor, Tensor] = {}
        for path in self.tensors if paths is None else paths:
            if isinstance(tensor := leaves[path], Tensor):
                try:
                    leaves[path] = changed[tensor] = changed.get(tensor) or change(tensor)
                except Error as error:
                    error.within(f"at {quote_path(path)}")
                    raise
        return self.unchecked(leaves, self._kinds, self.metadata)

    def close(self) -> None:
        """Release the files that `ckport.open` holds."""
        if self._release is not None:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, path: Path) -> Leaf:
        return self._leaves[path]

    def __contains__(self, path: object) -> bool:
        return path in self._leaves

    def __iter__(self) -> Iterator[Path]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def items(self) -> ItemsView[Path, Leaf]:
        return self._leaves.items()

    def values(self) -> ValuesView[Leaf]:
        return self._leaves.values()

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint.unchecked, (self._leaves, self._kinds, self.metadata)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self.tensors)} tensors and {len(self) - len(self.tensors)} other leaves>"


def _as_leaf(value: Any, path: Path) -> Leaf:
    if type(value) in LEAVES:
        return value  # type: ignore[no-any-return]
    if isinstance(value, Tensor | int | float | complex | str | bytes):  # a subclass, such as an enum's member
        return value
    if type(value).__module__.startswith("numpy"):
        return Tensor.from_array(value)
    raise Error(
        f"{quote_path(path)} is a {type(value).__name__}, which is no leaf",
        remedy="Use Checkpoint.from_tree for containers, and Tensor.from_array for another library's array.",
    )


def _same_containers(old: Path, new: Path) -> Iterator[tuple[Path, Path]]:
    """The containers above a leaf that are still the same ones after it has moved."""
    if len(old) == len(new):
        yield from ((old[:depth], new[:depth]) for depth in range(len(old)))
        return
    shorter = min(len(old), len(new))
    tail = 0
    while tail < shorter and old[-tail - 1] == new[-tail - 1]:
        tail += 1
        yield old[:-tail], new[:-tail]
    for depth in range(shorter - tail):
        yield old[:depth], new[:depth]
        if old[depth] != new[depth]:
            break


@contextmanager
def naming_tensors(ckpt: Checkpoint) -> Iterator[None]:
    """Add the source and the path to an error that a tensor raises while it streams."""
    try:
        yield
    except Error as error:
        for path, tensor in ckpt.tensors.items():
            if tensor is error.tensor:
                source = f" of {ckpt.metadata.source}" if ckpt.metadata.source else ""
                error.within(f"at {quote_path(path)}{source}").tensor = None
        raise

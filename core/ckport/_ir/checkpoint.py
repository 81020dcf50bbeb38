"""The checkpoint: an immutable, ordered, flat mapping from paths to leaves."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, overload

from .data import Data
from .errors import Error
from .flattening import Flattener
from .folds import Fold, unfolded
from .matching import Matcher
from .paths import Part, Path, parse_path, path_text, quote_path, untyped
from .patterns import Pattern
from .tensor import Tensor
from .text import printable, some
from .tree import DICT, LEAVES, Empty, Kind, Leaf, Node
from .views import ByName, Items, Values, View

if TYPE_CHECKING:
    from .._io.location import Location

_STORED = LEAVES | {Fold}
_ABSENT = object()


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


class Checkpoint(Mapping[Any, Leaf]):  # its keys are paths, but a string finds one too
    """Leaves by path, with the kinds of their containers in a side table that every method keeps right.

    >>> ckpt = Checkpoint.from_tree({"layers": [{"rate": 0.5}, ()], "step": 3})
    >>> list(ckpt)
    [('layers', 0, 'rate'), ('layers', 1), ('step',)]
    >>> ckpt.subtree("layers").to_tree()
    [{'rate': 0.5}, ()]
    """

    # `_leaves` may hold a `Fold` for a whole container, and `_kinds` then has nothing at or beneath that path.

    def __init__(
        self, leaves: Mapping[Any, Leaf], *, kinds: Mapping[Path, Kind] | None = None, metadata: Metadata | None = None
    ) -> None:
        self._leaves: dict[Path, Any] = dict(leaves) or {(): Empty()}
        self.metadata = metadata or Metadata()
        self._release: Callable[[], None] | None = None
        if not {tuple}.issuperset(map(type, self._leaves)):
            self._leaves = _with_paths(self._leaves)
        if not _STORED.issuperset(map(type, self._leaves.values())):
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
        leaves: dict[Path, Any],
        kinds: dict[Path, Kind],
        metadata: Metadata,
        release: Callable[[], None] | None = None,
    ) -> Checkpoint:
        """For the core: from parts that are known to fit. `release` is what `close` calls."""
        made = cls.__new__(cls)
        vars(made).update(_leaves=leaves, _kinds=kinds, metadata=metadata, _release=release)
        return made

    def folded(self) -> tuple[dict[Path, Any], dict[Path, Kind]]:
        """For the core: the parts that `unchecked` takes, in which a `Fold` stands for all its leaves and kinds."""
        return self._leaves, self._kinds

    def folded_nodes(self) -> Any:
        """For the core: `to_nodes`, with each `Fold` left as it is."""
        return self._nodes((), unfolds=False)

    def to_nodes(self) -> Any:
        """The tree with a `Node` for each container, empty ones too, so that a writer sees their kinds."""
        return self._nodes((), unfolds=True)

    def _nodes(self, path: Path, unfolds: bool) -> Any:
        if path not in self._leaves:
            children = [(key, self._nodes((*path, key), unfolds)) for key in self.children(path)]
            return Node(self._kinds.get(path, DICT), children)
        leaf = self._leaves[path]
        if type(leaf) is Fold and unfolds:
            return leaf.to_nodes()
        return Node(leaf.kind) if type(leaf) is Empty else leaf

    def to_tree(self, convert: Callable[[Tensor], Any] = lambda tensor: tensor) -> Any:
        """Nested dicts, lists, tuples and sets, with `convert` of each tensor. A named class becomes a dict."""

        def plain(value: Any) -> Any:
            if type(value) is Fold:
                items = value.children if value.is_flat else map(plain, value.children)
                return _plain_container(value.kind, value.parts, items)
            if type(value) is Node:
                return _plain_container(value.kind, value, map(plain, value.values()))
            return convert(value) if type(value) is Tensor else value

        return plain(self.folded_nodes())

    # Looking

    @cached_property
    def tensors(self) -> Mapping[Path, Tensor]:
        """The leaves that are tensors."""
        return MappingProxyType(ByName({path: leaf for path, leaf in self._leaves.items() if type(leaf) is Tensor}))

    @property
    def kinds(self) -> Mapping[Path, Kind]:
        """The kind of each container that is neither empty nor a plain dict."""
        return View(self._every_kind, self._kind_at) if self._folds else MappingProxyType(self._kinds)

    def _every_kind(self) -> Iterator[tuple[Path, Kind]]:
        yield from self._kinds.items()
        for path, fold in self._folds.items():
            yield from fold.kinds(path)

    def _kind_at(self, path: Path) -> Kind:
        fold = self._in_folds(path)
        return fold.kind if type(fold) is Fold and fold.kind != DICT else self._kinds[path]

    @cached_property
    def _folds(self) -> dict[Path, Fold]:
        if Fold not in map(type, self._leaves.values()):
            return {}
        return {path: leaf for path, leaf in self._leaves.items() if type(leaf) is Fold}

    def _in_folds(self, path: Path) -> Any:
        """The `Fold` or the leaf at a path that leads to a fold or into one; otherwise `_ABSENT`."""
        for depth in range(len(path) + 1) if self._folds and type(path) is tuple else ():
            if (fold := self._folds.get(path[:depth])) is not None:
                return fold.at(path[depth:], _ABSENT)
        return _ABSENT

    def _has(self, path: Path) -> bool:
        """Whether it is a leaf or a container."""
        return path in self._leaves or path in self._children or self._in_folds(path) is not _ABSENT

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

    def children(self, path: Path | str = ()) -> list[Part]:
        """The keys of the container at `path`, in order; none for a leaf or a path that is not there."""
        if isinstance(path, str):
            return [] if (found := self._resolved((), _parts(path))) is None else self.children(found)
        if self._folds and type(fold := self._in_folds(path)) is Fold:
            return list(fold.parts)
        keys, kind = self._children.get(path, []), self._kinds.get(path, DICT)
        return list(range(len(keys)) if kind.is_sequence else kind.fields or keys)

    def find(self, path: Path | str) -> Path:
        """The leaf or container that `path` names, where "0" also names 0. Raises `Error` if there is none."""
        parts = _parts(path)
        if (found := self._resolved((), parts)) is None:
            raise self._lacks(parts)
        return found

    def _resolved(self, parent: Path, parts: Path) -> Path | None:
        """The real path of `parts` beneath `parent`. Several of them may be one name that has slashes of its own."""
        if not parts:
            return parent
        for count in range(1, len(parts) + 1):
            name = "/".join(untyped(parts[:count]))
            for key in _spellings(parts[0] if count == 1 else name):
                if self._has((*parent, key)) and (found := self._resolved((*parent, key), parts[count:])) is not None:
                    return found
        return None

    def _lacks(self, parts: Path) -> Error:
        depth = next(depth for depth in reversed(range(len(parts))) if self._resolved((), parts[:depth]) is not None)
        parent = self.find(parts[:depth])
        names = list(map(str, self.children(parent)))
        has_slashes = any("/" in name for name in names)
        wanted = "/".join(untyped(parts[depth:])) if has_slashes else str(parts[depth])
        if any(name.startswith(f"{wanted}.") for name in names):
            remedy = f"Names start with '{wanted}.', but a dot does not nest until the transform 'split .' is applied."
        elif (close := Matcher(names).nearest(wanted)) is not None:
            remedy = f"Did you mean {quote_path((*parent, close))}?"
        else:
            remedy = f"It has {some(names, 8)}." if names else "It is a leaf."
        return Error(f"{quote_path(parent)} has no {wanted!r}", remedy=remedy)

    def _path_of(self, key: Part) -> Path | None:
        """What a key that is no tuple names: the path that it spells, or else a name at the top, as it stands."""
        spelt = self._resolved((), _parts(key)) if key != "" else None
        return spelt if spelt is not None else self._resolved((), (key,))

    def match(self, *patterns: Pattern | str, optional: bool = False) -> list[Path]:
        """The leaves that any pattern selects, in order. Unless `optional`, each pattern must select something."""
        leaves, _, chosen = self._matching(patterns, optional)
        return [path for path, _ in unfolded((path, leaf) for path, leaf in leaves.items() if path in chosen)]

    def _matching(
        self, patterns: Iterable[Pattern | str], optional: bool
    ) -> tuple[dict[Path, Any], dict[Path, Kind], set[Path]]:
        """The leaves and kinds, with only those folds that are selected whole or not at all, and what is selected."""
        parsed = [Pattern(each) if isinstance(each, str) else each for each in patterns]
        leaves, kinds = self._unfolding(
            path
            for path, fold in self._folds.items()
            if any(not pattern.matches(path) and fold.may_hold_match(path, pattern) for pattern in parsed)
        )
        chosen: set[Path] = set()
        for pattern in parsed:
            selected = list(filter(pattern.among(leaves).matches, leaves))
            if not selected and not optional:
                raise Error(f"no path matches '{pattern.text}'", remedy=self._hint_for(pattern.text))
            chosen.update(selected)
        return leaves, kinds, chosen

    def _hint_for(self, pattern: str) -> str:
        """People type a module's name for all of its flat names, as `model.layers.3` or `embed_tokens`."""
        for widened in f"{pattern}.*", f"*.{pattern}.*":
            if any(map(Pattern(widened).among(self._leaves).matches, self._leaves)):
                return f"Did you mean '{widened}'?"
        close = Matcher(map(path_text, (*self._children, *self._leaves))).nearest(pattern)
        return f"Did you mean '{close}'?" if close else f"Paths include {some(map(path_text, self._leaves), 3)}."

    def _unfolding(self, paths: Iterable[Path]) -> tuple[dict[Path, Any], dict[Path, Kind]]:
        """The leaves and kinds, with those of the folds at `paths` spelt out."""
        folds = {path: self._folds[path] for path in paths}
        if not folds:
            return self._leaves, self._kinds
        leaves: dict[Path, Any] = {}
        kinds = dict(self._kinds)
        for path, leaf in self._leaves.items():
            leaves.update(leaf.leaves(path) if path in folds else [(path, leaf)])
            kinds.update(leaf.kinds(path) if path in folds else ())
        return leaves, kinds

    # Making a new one

    def replace(self, leaves: Mapping[Path, Leaf]) -> Checkpoint:
        """A checkpoint of exactly these leaves, with this one's metadata and the kinds that still fit."""
        if leaves is self:
            return Checkpoint(self._leaves, kinds=self._kinds, metadata=self.metadata)
        return Checkpoint(leaves, kinds=self.kinds, metadata=self.metadata)

    def select(self, *patterns: Pattern | str, optional: bool = False) -> Checkpoint:
        """Only the leaves that `match` gives."""
        leaves, kinds, chosen = self._matching(patterns, optional)
        kept = {path: leaf for path, leaf in leaves.items() if path in chosen}
        return Checkpoint(kept, kinds=kinds, metadata=self.metadata)

    def drop(self, *patterns: Pattern | str, optional: bool = False) -> Checkpoint:
        """All but the leaves that `match` gives. Raises `Error` if that is nothing."""
        leaves, kinds, chosen = self._matching(patterns, optional)
        if len(chosen) == len(leaves):
            raise Error("nothing would be left", remedy="Use a narrower pattern.")
        kept = {path: leaf for path, leaf in leaves.items() if path not in chosen}
        return Checkpoint(kept, kinds=kinds, metadata=self.metadata)

    def with_metadata(self, **changes: Any) -> Checkpoint:
        """The same tree, with some fields of `Metadata` changed."""
        return self.unchecked(self._leaves, self._kinds, dataclasses.replace(self.metadata, **changes))

    def subtree(self, path: Path | str) -> Checkpoint:
        """What lies at `path`, as the root."""
        root = self.find(path)
        if (found := self._in_folds(root)) is not _ABSENT:
            return self.unchecked({(): found}, {}, self.metadata)
        depth = len(root)
        leaves = {path[depth:]: leaf for path, leaf in self._leaves.items() if path[:depth] == root}
        kinds = {path[depth:]: kind for path, kind in self._kinds.items() if path[:depth] == root}
        return self.unchecked(leaves, kinds, self.metadata)

    def graft(self, path: Path | str, branch: Checkpoint) -> Checkpoint:
        """`branch`, with its kinds, in place of whatever is at `path`, or after the rest if nothing is."""
        if isinstance(path, str):
            path = self._path_of(path) or _parts(path)
        depth = len(path)
        old_leaves, old_kinds = self._unfolding(path[:end] for end in range(depth) if path[:end] in self._folds)
        new_leaves, new_kinds = branch.folded()
        grafted = {(*path, *inner): leaf for inner, leaf in new_leaves.items()}
        leaves: dict[Path, Leaf] = {}
        kinds = {old: kind for old, kind in old_kinds.items() if old[:depth] != path}
        for old, leaf in old_leaves.items():
            if old[:depth] == path:
                leaves.update(grafted)
                grafted = {}
            elif type(leaf) is Empty and path[: len(old)] == old:
                kinds[old] = leaf.kind
            else:
                leaves[old] = leaf
        kinds.update({(*path, *inner): kind for inner, kind in new_kinds.items()})
        return Checkpoint(leaves | grafted, kinds=kinds, metadata=self.metadata)

    def map_paths(self, rename: Callable[[Path], Path | None]) -> Checkpoint:
        """Each leaf at `rename` of its path, or left out for None. Two paths that become one are an error."""
        leaves: dict[Path, Leaf] = {}
        origins: dict[Path, Path] = {}
        kinds: dict[Path, Kind] = {}
        old_leaves, old_kinds = self._unfolding(self._folds)
        for old, leaf in old_leaves.items():
            new = rename(old)
            if new is None:
                continue
            if origins.setdefault(new, old) != old:
                raise Error(f"{quote_path(origins[new])} and {quote_path(old)} would both become {quote_path(new)}.")
            leaves[new] = leaf
            for before, after in _same_containers(old, new) if old_kinds else ():
                if before in old_kinds:
                    kinds.setdefault(after, old_kinds[before])
        return Checkpoint(leaves, kinds=kinds, metadata=self.metadata)

    def map_tensors(self, change: Callable[[Tensor], Tensor], paths: Iterable[Path | str] | None = None) -> Checkpoint:
        """`change` of the tensors at `paths`, or of all. It is called once for a tie, which stays one."""
        leaves = dict(self._leaves)
        changed: dict[Tensor, Tensor] = {}
        for each in self.tensors if paths is None else paths:
            path = self.find(each) if isinstance(each, str) else each
            if isinstance(tensor := leaves[path] if path in leaves else self[path], Tensor):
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

    @overload
    def __getitem__(self, path: Path) -> Leaf: ...
    @overload
    def __getitem__(self, path: Part) -> Any: ...
    def __getitem__(self, path: Path | Part) -> Any:
        """A leaf by its path. A string is a path as `inspect` shows it, and gives a container as a checkpoint."""
        if isinstance(path, str | int):
            return self._named(path)
        leaf: Leaf | Fold
        if not self._folds or (leaf := self._in_folds(path)) is _ABSENT:
            leaf = self._leaves[path]
        if isinstance(leaf, Fold):
            raise KeyError(path)
        return leaf

    def _named(self, key: Part) -> Leaf | Checkpoint:
        if (path := self._path_of(key)) is None:
            missing = KeyError(key)
            missing.add_note(printable(self._lacks(_parts(key) or (key,)).message))
            raise missing
        return self[path] if path in self else self.subtree(path)

    def get(self, key: Any, default: Any = None) -> Any:
        is_absent = isinstance(key, str | int) and key not in self  # which spares the search for a similar name
        return default if is_absent else super().get(key, default)

    def _ipython_key_completions_(self) -> list[str]:
        return ["/".join(untyped(path)) for path in self._leaves]

    def __contains__(self, path: object) -> bool:
        if isinstance(path, str | int):
            return self._path_of(path) is not None
        return super().__contains__(path) if self._folds else path in self._leaves

    def __iter__(self) -> Iterator[Path]:
        return (path for path, _ in self.items()) if self._folds else iter(self._leaves)

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _count(self) -> int:
        return len(self._leaves) + sum(fold.count() - 1 for fold in self._folds.values())

    def __bool__(self) -> bool:
        return True  # an empty one has a leaf too

    def items(self) -> ItemsView[Path, Leaf]:
        return Items(self, lambda: unfolded(self._leaves.items())) if self._folds else self._leaves.items()

    def values(self) -> ValuesView[Leaf]:
        return Values(self, self._every_value) if self._folds else self._leaves.values()

    def _every_value(self) -> Iterator[Leaf]:
        return chain.from_iterable(leaf.values() if type(leaf) is Fold else (leaf,) for leaf in self._leaves.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint.unchecked, (self._leaves, self._kinds, self.metadata)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self.tensors)} tensors and {len(self) - len(self.tensors)} other leaves>"

    def _repr_html_(self) -> str:
        """What `ckport inspect` shows, for a notebook."""
        from .display import as_html
        from .outline import outline, totals

        source, step = self.metadata.source, self.metadata.step
        facts = [self.metadata.format, None if step is None else f"step {step}", totals(self.tensors.values())]
        heading = f"{source or 'Checkpoint'}: {', '.join(filter(None, facts))}"
        return as_html(heading, outline(self.folded_nodes(), {}, fold=True))


def _parts(path: Path | Part) -> Path:
    if isinstance(path, str):
        return parse_path(path.removesuffix("/"))
    return (path,) if isinstance(path, int) else tuple(path)


def _spellings(key: Part) -> list[Part]:
    """The key, and the one that many formats make of it: "0" of 0, or 0 of "0"."""
    if isinstance(key, str):
        return [key, int(key)] if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", key) else [key]
    return [key, str(key)]


def _with_paths(leaves: Mapping[Any, Any]) -> dict[Path, Any]:
    """A string is a name at the top, as in a state dict."""
    found: dict[Path, Any] = {}
    for key, leaf in leaves.items():
        path = (key,) if type(key) is str else key
        if type(path) is not tuple:
            raise Error(f"a path is a string, or a tuple of str and int, not {key!r}.")
        if path in found:
            raise Error(f"{quote_path(path)} is given twice, as a string and as a tuple", remedy="Keep one of them.")
        found[path] = leaf
    return found


def _plain_container(kind: Kind, keys: Iterable[Part], children: Iterable[Any]) -> Any:
    if not kind.is_sequence:
        return dict(zip(keys, children, strict=True))
    items = list(children)
    if kind.base == "set":
        with suppress(TypeError):  # a set of arrays stays a list
            return set(items)
    return tuple(items) if kind.base == "tuple" else items


def _as_leaf(value: Any, path: Path) -> Leaf:
    if type(value) in _STORED:
        return value  # type: ignore[no-any-return]
    if isinstance(value, Tensor | int | float | complex | str | bytes):  # a subclass, such as an enum's member
        return value
    if type(value).__module__.startswith("numpy"):
        return Tensor.from_array(value)
    raise Error(
        f"{quote_path(path)} is a {type(value).__name__}, which is not a leaf",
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


def paths_by_tensor(ckpt: Checkpoint) -> dict[Tensor, list[Path]]:
    """Where each tensor is. A tied one has several paths."""
    found: dict[Tensor, list[Path]] = {}
    for path, tensor in ckpt.tensors.items():
        found.setdefault(tensor, []).append(path)
    return found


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

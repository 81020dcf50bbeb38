"""Finding a name in the text of each path, between `/` or `.` or the ends, and putting another in its place."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ckport import Checkpoint, Error, Kind, Leaf, Path, Pattern, parse_path, path_text, quote_path

from ..messages import listed
from .common import retyped

NUMBER = "{}"  # in a name, any layer's


class NameMatch(NamedTuple):
    """A path whose text is `before + name + after`."""

    path: Path
    before: str
    name: str
    after: str

    def renamed(self, name: str) -> Path:
        """The path with another name in that place."""
        new, head, tail = (
            parse_path(text) for text in (self.before + name + self.after, self.before, "x" + self.after)
        )
        # The parts before and after the name are the same ones, so an int among them stays an int.
        first, last = max(len(head) - 1, 0), len(tail) - 1
        old_end, new_end = len(self.path) - last, len(new) - last
        return (*self.path[:first], *retyped(new[first:new_end], self.path[first:old_end]), *self.path[old_end:])


Placed = list[tuple[Path, Leaf]]


def check_layer(layer: str) -> None:
    if layer.count(NUMBER) != 1:
        raise Error(f"'{layer}' needs one {{}} where the layer's number stands, as in Block_{{}}.")


def find(ckpt: Checkpoint, names: Sequence[str], patterns: Sequence[Pattern], optional: bool) -> list[NameMatch]:
    """The first place in each selected path where one of the names stands."""
    longest_first = sorted(names, key=len, reverse=True)
    choices = "|".join("[0-9]+".join(map(re.escape, name.split(NUMBER))) for name in longest_first)
    paths = ckpt.match(*patterns, optional=optional) if patterns else list(ckpt)
    for end in ("(?![^/.])", r"(?=\\/)"):  # the second is a slash inside a name, as in TensorFlow's
        regex = re.compile(rf"(.*?)(?<![^/.])({choices}){end}(.*)", re.DOTALL)
        if hits := [NameMatch(path, *found.groups()) for path in paths if (found := regex.match(path_text(path)))]:
            break
    if not hits and not optional:
        raise Error(
            f"no path has '{names[0]}' as a whole name, between / or dots", remedy=f"Paths include {listed(paths)}."
        )
    return hits


def rebuilt(ckpt: Checkpoint, moves: dict[Path, Placed], lists: Iterable[Path] = ()) -> Checkpoint:
    """The checkpoint with what `moves` gives in place of each of its paths."""
    leaves: dict[Path, Leaf] = {}
    kinds = dict(ckpt.kinds)
    for old, kept in ckpt.items():
        for new, leaf in moves.get(old, [(old, kept)]):
            if new in leaves:
                raise Error(f"{quote_path(new)} would exist twice", remedy="Choose another name, or drop it first.")
            leaves[new] = leaf
            if new != old:
                kinds.update({after: ckpt.kinds.get(before, Kind()) for before, after in _inner(old, new)})
    kinds.update(dict.fromkeys(lists, Kind("list")))
    kinds = {path: kind for path, kind in kinds.items() if kind != Kind()}
    return Checkpoint(leaves, kinds=kinds, metadata=ckpt.metadata)


def _inner(old: Path, new: Path) -> Iterator[tuple[Path, Path]]:
    """The containers between the changed name and the leaf, before and after."""
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
        yield old, new

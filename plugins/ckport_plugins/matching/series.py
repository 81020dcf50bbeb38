"""Folding the tensors of repeated layers into one series each."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

from ckport import Path, Tensor

Shape = tuple[int, ...]
#: A name, cut at its numbers: text, number, text, …
_Cut = tuple[str, ...]

#: What precedes the number of a list's member, as opposed to those of `fc1` and `wi_0`.
_LIST = re.compile(r"(^|[./]|(layer|block|expert)s?[._/]*|\bh_?\.?_?)$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Series:
    """Tensors of one shape whose names differ only in the numbers of layers or experts. It may be just one.

    It counts as one tensor, with an axis for each such number in front of the stored ones.
    """

    texts: tuple[str, ...]  # the name, around those numbers
    numbers: tuple[tuple[str, ...], ...]  # the values of each, ascending
    paths: tuple[Path, ...]  # in the order of those axes
    tensors: tuple[Tensor, ...]
    positions: tuple[int, ...]  # in the checkpoint

    @property
    def position(self) -> int:
        return self.positions[0]

    @property
    def name(self) -> str:
        return "*".join(self.texts)

    @cached_property
    def shape(self) -> Shape:
        return (*map(len, self.numbers), *self.tensors[0].shape)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ranks(self) -> int:
        """Among how many ranks it may be cut up. Their files open side by side, with a number for each."""
        return len(self.numbers[0]) if self.numbers and self.name.startswith("*/") else 1

    def members(self) -> list["Series"]:
        """A series for each of its tensors."""
        return [
            Series((name_of(path),), (), (path,), (tensor,), (position,))
            for path, tensor, position in zip(self.paths, self.tensors, self.positions, strict=True)
        ]


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def fold(tensors: Mapping[Path, Tensor]) -> list[Series]:
    """Each tensor in exactly one series.

    >>> import numpy as np
    >>> names = [f"h.{layer}.ln_{norm}.weight" for layer in range(3) for norm in (1, 2)]
    >>> [(each.name, each.shape) for each in fold({(name,): Tensor.from_array(np.ones(8)) for name in names})]
    [('h.*.ln_1.weight', (3, 8)), ('h.*.ln_2.weight', (3, 8))]
    """
    cuts = {path: tuple(re.split(r"([0-9]+)", name_of(path))) for path in tensors}
    indices: dict[Path, list[int]] = {path: [] for path in tensors}  # where its cut has the number of a layer
    for at in range(1, max(map(len, cuts.values()), default=0), 2):
        lists: dict[_Cut, list[Path]] = {}
        for path, cut in cuts.items():
            if at < len(cut):
                lists.setdefault(_blanked(cut[:at], indices[path]), []).append(path)
        for paths in lists.values():
            if _is_list([(cuts[path], tensors[path].shape) for path in paths], at):
                for path in paths:
                    indices[path].append(at)
    alike: dict[tuple[_Cut, Shape], list[Path]] = {}
    for path, cut in cuts.items():
        alike.setdefault((_blanked(cut, indices[path]), tensors[path].shape), []).append(path)
    positions = {path: position for position, path in enumerate(tensors)}
    return [each for paths in alike.values() for each in _grids(paths, indices[paths[0]], cuts, tensors, positions)]


def _blanked(cut: _Cut, indices: list[int]) -> _Cut:
    return tuple("" if at in indices else piece for at, piece in enumerate(cut))


def _is_list(tensors: list[tuple[_Cut, Shape]], at: int) -> bool:
    """Whether the modules that differ in this number are mostly built alike, and are more than a numbered few."""
    uses = Counter((cut[:at], cut[at + 1 :], shape) for cut, shape in tensors)
    repeated = sum(count for count in uses.values() if count > 1)
    layers = {re.sub(r"[^./]*$", "", "".join(cut[at + 1 :])) for cut, _ in tensors}
    before = "".join(tensors[0][0][:at])
    return 2 * repeated > len(tensors) and (len(layers) > 1 or _LIST.search(before) is not None)


def _grids(
    paths: list[Path],
    indices: list[int],
    cuts: Mapping[Path, _Cut],
    tensors: Mapping[Path, Tensor],
    positions: Mapping[Path, int],
) -> Iterator[Series]:
    """The series of tensors that are alike: one if each combination of their numbers occurs."""
    values = {at: sorted({cuts[path][at] for path in paths}, key=lambda text: (len(text), text)) for at in indices}
    indices = [at for at in indices if len(values[at]) > 1]
    found = {tuple(cuts[path][at] for at in indices): path for path in paths}
    numbers = tuple(tuple(values[at]) for at in indices)
    if len(paths) == len(found) == math.prod(map(len, numbers)):
        cut, edges = cuts[paths[0]], [-1, *indices, len(cuts[paths[0]])]
        texts = tuple("".join(cut[start + 1 : stop]) for start, stop in pairwise(edges))
        ordered = tuple(found[index] for index in product(*numbers))
        yield Series(texts, numbers, ordered, tuple(tensors[p] for p in ordered), tuple(positions[p] for p in ordered))
        return
    # Two paths have one text if they differ as 0 and "0" do, or as "a/b" and ("a", "b").
    parts = [[path for path in paths if cuts[path][indices[0]] == n] for n in numbers[0]] if indices else zip(paths)
    for part in parts:
        yield from _grids(list(part), indices[1:], cuts, tensors, positions)

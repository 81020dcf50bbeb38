"""Orbax's directories, from 0.0.12 on. Public: apax builds on it.

`items` tells a tree from a step with items, `tree` reads the structure, `zarr` the arrays, and `stores` their bytes.
"""

import re
from collections.abc import Iterable

from ckport import Checkpoint, Error, Format, Location

from .items import ARRAY_FILE, TOP_FILES, Saved, is_checkpoint, is_finished
from .stores import PROCESS
from .tree import is_tree
from .writing import EMPTY_CLASS, HOLDS, check_tree, write_checkpoint

__all__ = ["Orbax", "write_checkpoint"]

_FLAX_PREFIX = "checkpoint_"
_INNER_FILE = re.compile(r"[0-9a-f]{32}|process_\d+|metadata|manifest\.ocdbt|_strings\.json|commit_success\.txt")
_DEEPEST_PART = 8


class Orbax(Format):
    """An Orbax checkpoint of any version: one tree, or a CheckpointManager's step, which opens by item.

    It is written as plain zarr2. A step is N/default/, where CheckpointManager finds it; with prefix=checkpoint_, or in
    a run that Flax has written, it is what Flax's restore_checkpoint finds.

    Example: ckport convert model.msgpack run/ --to 'orbax step=100 keep=2'
    """

    holds = HOLDS

    def sniff(self, source: Location) -> bool:
        return is_checkpoint(source)

    def locate(self, source: Location) -> Location | None:
        name = source.name
        if name in TOP_FILES and source.is_file() and is_checkpoint(source.parent):
            return source.parent
        is_inner = ARRAY_FILE.fullmatch(name) or _INNER_FILE.fullmatch(name)
        if (is_inner and source.is_file()) or (PROCESS.fullmatch(name) and source.is_dir()):
            above = source
            for _ in range(_DEEPEST_PART):
                if is_checkpoint(above := above.parent):
                    return above if source.is_dir() or source in self.files(above) else None
        return None

    def read(self, source: Location) -> Checkpoint:
        return Saved(source).read()

    def is_finished(self, source: Location, earlier: Iterable[Location]) -> bool:
        return is_finished(source, earlier)

    def files(self, source: Location) -> list[Location]:
        return list(dict.fromkeys(Saved(source).files()))

    def prepare(self, ckpt: Checkpoint, target: Location, *, step: int | float | None = None) -> Checkpoint:
        check_tree(ckpt)
        if _is_managed(target, step) and (not isinstance(step, int) or step < 0):
            raise Error(
                f"a CheckpointManager finds only whole steps from 0 up, not {step}",
                remedy=f"Pass another with step=, or write a Flax run with prefix={_FLAX_PREFIX}.",
            )
        return ckpt

    def write(self, ckpt: Checkpoint, target: Location, *, step: int | float | None = None) -> Location:
        return write_checkpoint(ckpt, target, as_step=_is_managed(target.destination, step))

    def read_back(self, ckpt: Checkpoint, target: Location) -> Checkpoint:
        found = self.read(target)
        emptied = {path: leaf for path, leaf in ckpt.items() if leaf == EMPTY_CLASS and found.get(path, 0) is None}
        return found.replace({**found, **emptied}) if emptied else found


def _is_managed(target: Location, step: int | float | None) -> bool:
    """Whether a step holds items, as a manager's does, or is itself the tree, as Flax's is. Its neighbours decide."""
    if step is None:
        return False
    number = r"-?\d+(\.\d+)?(e[-+]?\d+)?"
    prefix = re.sub(f"{number}$", "", target.name)
    for name in target.parent.names():
        if re.fullmatch(re.escape(prefix) + number, name):
            other = target.parent / name
            if other.is_file() or is_checkpoint(other):
                return other.is_dir() and not is_tree(other)
    return prefix != _FLAX_PREFIX

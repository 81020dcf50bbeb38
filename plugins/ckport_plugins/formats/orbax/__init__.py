"""Orbax's directories, from 0.0.12 on. Public: apax builds on it.

`items` tells a tree from a step with items, `tree` reads the structure, `zarr` the arrays, and `stores` their bytes.
`holding` says what can be written, `writing` writes the structure, `arrays` the arrays, and `indexing` OCDBT's index.
"""

import re
from collections.abc import Iterable
from typing import Literal

from ckport import Checkpoint, Error, Format, Location, Size, argument, note

from .arrays import Encoding
from .holding import EMPTY_CLASS, HOLDS, check_tree
from .items import ARRAY_FILE, TOP_FILES, Saved, in_its_item, is_checkpoint, is_finished
from .runs import FLAX_PREFIX, StepForm, step_form
from .stores import PROCESS
from .writing import write_checkpoint

__all__ = ["Encoding", "Orbax", "write_checkpoint"]

_INNER_FILE = re.compile(r"[0-9a-f]{32}|process_\d+|metadata|manifest\.ocdbt|_strings\.json|commit_success\.txt")
_DEEPEST_PART = 8


class Orbax(Format):
    """An Orbax checkpoint of any version: one tree, or a CheckpointManager's step, which opens by item.

    It is written in OCDBT, with large arrays in chunks, in data files of at most shard=SIZE (1GB). ocdbt=false writes
    a plain zarr directory for each array, which is the default in a run without OCDBT.
    A step is N/default/, where CheckpointManager finds it; with prefix=checkpoint_, or in a run that Flax has written,
    it is what Flax's restore_checkpoint finds.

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

    def prepare(
        self,
        ckpt: Checkpoint,
        target: Location,
        *,
        step: int | float | None = None,
        ocdbt: bool | None = None,
        shard: Size | None = None,
    ) -> Checkpoint:
        if shard is not None and ocdbt is False:
            raise Error("plain zarr has a file for each array, whatever its size", remedy="Leave out shard= or ocdbt=.")
        form = step_form(target, step)
        if form.has_items and (not isinstance(step, int) or step < 0):
            raise Error(
                f"a CheckpointManager finds only whole steps from 0 up, not {step}",
                remedy=f"Pass another with step=, or write a Flax run with prefix={FLAX_PREFIX}.",
            )
        is_ocdbt = _is_ocdbt(form, ocdbt, shard)
        if ocdbt is None and not is_ocdbt:
            asking = argument("dst_format", "orbax ocdbt=true")
            note(f"The step is plain zarr, since the run's latest is not in OCDBT either. {asking} changes that.")
        ckpt = in_its_item(ckpt) if form.has_items else ckpt
        check_tree(ckpt, ocdbt=is_ocdbt)
        return ckpt

    def write(
        self,
        ckpt: Checkpoint,
        target: Location,
        *,
        step: int | float | None = None,
        ocdbt: bool | None = None,
        shard: Size | None = None,
        compress: Literal["none", "zstd"] = "none",
    ) -> Location:
        form = step_form(target.destination, step)
        encoding = Encoding(ocdbt=_is_ocdbt(form, ocdbt, shard), zstd=compress == "zstd", file_size=shard)
        return write_checkpoint(ckpt, target, encoding, as_step=form.has_items)

    def read_back(self, ckpt: Checkpoint, target: Location) -> Checkpoint:
        found = self.read(target)
        emptied = {path: leaf for path, leaf in ckpt.items() if leaf == EMPTY_CLASS and found.get(path, 0) is None}
        return found.replace({**found, **emptied}) if emptied else found


def _is_ocdbt(form: StepForm, asked: bool | None, shard: int | None) -> bool:
    return (form.ocdbt or shard is not None) if asked is None else asked

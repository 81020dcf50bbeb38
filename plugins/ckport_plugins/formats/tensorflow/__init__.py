"""TensorFlow's checkpoints. One is a *prefix* that several files share; here its `.index` file stands for it."""

import codecs
import re

from ckport import Checkpoint, Error, Format, Location, Metadata, Step

from .variables import read_v1, read_v2
from .wire import is_table

_INDEX, _STATE = ".index", "checkpoint"
_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_SIDE_FILE = re.compile(r"(.*)\.(data-\d+-of-\d+|meta)")
_V1_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")
_NUMBERED = re.compile(r"(?P<series>.*[-_.=]|)(?P<number>[0-9]+)(\.[A-Za-z]\w*)*")
_LAST_SAVED = re.compile(rb'^\s*model_checkpoint_path\s*:\s*"(.*)"', re.MULTILINE)


class TensorFlow(Format):
    """A TensorFlow checkpoint, V1 or V2, or the variables of a SavedModel. TensorFlow itself is not needed.

    Name the prefix, any of its files, or the directory, which opens where tf.train.latest_checkpoint would. Each key
    is one flat name, and a partitioned variable is joined.

    Example: ckport convert train/model.ckpt-1000 model.safetensors -t 'drop *Adam*'
    """

    def sniff(self, source: Location) -> bool:
        if source.is_dir():
            return any((source / name).is_file() for name in _GRAPHS)
        return source.is_file() and (is_table(source.data()) or _has_data(source))

    def locate(self, source: Location) -> Location | None:
        name, directory = source.name, source.parent
        if name in _GRAPHS or (name == _STATE and _last_saved(directory) is not None):
            return directory
        side = _SIDE_FILE.fullmatch(name) if source.exists() else None
        found = _checkpoint(directory, side[1] if side else name)
        if found is None and side and side[2] != "meta":
            raise Error(
                "it holds only values", remedy=f"Their names and shapes are in {side[1]}{_INDEX}, which is missing."
            )
        return found

    def steps(self, directory: Location) -> list[Step]:
        names, last = directory.names(), _last_saved(directory)
        prefixes = {name.removesuffix(_INDEX) for name in names if name.endswith(_INDEX)}
        prefixes |= {shard[1] for name in names if (shard := _V1_SHARD.fullmatch(name))}
        if last is not None:  # V1 files have no suffix that tells them
            series = _series(last)[0]
            prefixes |= {name for name in names if _series(name)[0] == series and not _SIDE_FILE.fullmatch(name)}
        found = {prefix: _checkpoint(directory, prefix) for prefix in prefixes if not prefix.endswith(_INDEX)}
        steps = [(prefix, *_series(prefix), place) for prefix, place in found.items() if place and self.sniff(place)]
        steps.sort(key=lambda step: (step[0] != last, -(step[2] or 0), step[0]))
        return [Step(number, place, series=series) for _, series, number, place in steps]

    def read(self, source: Location) -> Checkpoint:
        if source.is_dir():
            source = source / "variables" / f"variables{_INDEX}"
            if not source.is_file():
                raise Error(
                    f"{source} is missing", remedy="A SavedModel without it has its weights, if any, inside the graph."
                )
        if source.name.endswith(_INDEX):
            layout, variables = "v2", read_v2(source)
        else:
            layout, variables = "v1", read_v1(_v1_files(source))
        return Checkpoint.from_tree(variables, metadata=Metadata(details={"version": layout}))


def _has_data(index: Location) -> bool:
    """Whether an index, which may be cut, has a data file beside it."""
    start = f"{index.name.removesuffix(_INDEX)}.data-"
    return index.name.endswith(_INDEX) and any(name.startswith(start) for name in index.parent.names())


def _checkpoint(directory: Location, prefix: str) -> Location | None:
    """The file that stands for a prefix: its index, its V1 table, or the first of several."""
    if not prefix.strip("."):
        return None
    if (index := directory / f"{prefix}{_INDEX}").is_file():
        return index
    shards = (name for name in directory.names() if (shard := _V1_SHARD.fullmatch(name)) and shard[1] == prefix)
    table = directory / (prefix if (directory / prefix).is_file() else next(shards, prefix))
    return table if table.is_file() and is_table(table.data()) else None


def _v1_files(table: Location) -> list[Location]:
    if (shard := _V1_SHARD.fullmatch(table.name)) is None:
        return [table]
    return [table.parent / f"{shard[1]}-{number:05}-of-{shard[2]}" for number in range(int(shard[2]))]


def _series(prefix: str) -> tuple[str, int | None]:
    """The series that a prefix is in, and its step. A last `model.ckpt` belongs with `model.ckpt-10`."""
    numbered = _NUMBERED.fullmatch(prefix)
    return (prefix, None) if numbered is None else (numbered["series"].rstrip("-_."), int(numbered["number"]))


def _last_saved(directory: Location) -> str | None:
    """The name that the `checkpoint` file gives. Its directory is that of the machine which saved, and is not used."""
    state = directory / _STATE
    found = _LAST_SAVED.search(state.read()) if b"model_checkpoint_path" in state.head else None
    if found is None:
        return None
    path = codecs.decode(found[1], "unicode_escape", "replace").encode("latin-1", "replace").decode(errors="replace")
    return re.split(r"[/\\]", path)[-1]

"""Keras's files: HDF5, alone or as the member `model.weights.h5` of a `.keras` archive.

A path is a dataset's path in the file. Sharded weights are files `STEM_00000.weights.h5` and so on, with an index
`STEM.weights.json` whose `weight_map` gives one shard or several for each layer.
"""

import re

from ckport import Checkpoint, Damaged, Data, Error, Format, Location, Metadata, note
from ckport.text import some

from .hdf5 import MAGIC, Hdf5, read_hdf5
from .json_file import read_json
from .leftovers import with_tail
from .zip import Archive, first_name

_WEIGHTS, _INDEX = "model.weights.h5", "model.weights.json"
_DESCRIPTIONS = ("metadata.json", "config.json")
_WEIGHT_FILE = re.compile(r".*\.weights\.(h5|npz|json)")
_SHARD = re.compile(r"(?P<stem>.*)_(?P<number>[0-9]{5})\.weights\.h5")


class Keras(Format):
    """Keras weights, from .h5, .weights.h5, a .keras archive or its unpacked directory, by their paths in HDF5.

    The model's architecture is not read.

    Example: ckport convert model.keras weights.safetensors -t 'drop optimizer'
    """

    def sniff(self, source: Location) -> bool:
        if source.is_dir():
            return all((source / name).is_file() for name in (_WEIGHTS, "metadata.json"))
        if source.head.startswith(MAGIC):
            return True
        first = first_name(source.head)
        is_likely = first in _DESCRIPTIONS or _WEIGHT_FILE.fullmatch(first) or first.startswith("assets/")
        return bool(is_likely) and not {_WEIGHTS, _INDEX}.isdisjoint(Archive(source.data()).members)

    def read(self, source: Location) -> Checkpoint:
        if source.is_dir():
            return _read_directory(source)
        if first_name(source.head):
            return _read_archive(source)
        found = read_hdf5(source.data())
        return _checkpoint(found, source.data(), _other_shards(source, found))


def _checkpoint(found: Hdf5, data: Data, partial: str | None) -> Checkpoint:
    details = {"keras_version": found.keras_version} if found.keras_version else {}
    ckpt = Checkpoint.from_tree(found.tree, metadata=Metadata(details=details, partial=partial))
    return with_tail(ckpt, data, found.tail, "the HDF5 data")


def _read_archive(source: Location) -> Checkpoint:
    archive = Archive(source.data())
    if _INDEX in archive.members and _WEIGHTS not in archive.members:
        raise Error(
            "its weights are in shards, which ckport does not join", remedy="Load it with Keras, and save it whole."
        )
    # Opening a member shows up a damaged name.
    others = [name for name in archive.files() if name not in (_WEIGHTS, *_DESCRIPTIONS) and archive.open(name).size]
    return with_tail(_read_model(archive.open(_WEIGHTS), others), source.data(), archive.tail, "the first zip archive")


def _read_directory(source: Location) -> Checkpoint:
    """Unlike an archive, it may hold files that are not the model's."""
    weights = [name for name in source.names() if name != _WEIGHTS and _WEIGHT_FILE.fullmatch(name)]
    assets = [f"assets/{name}" for name in (source / "assets").walk()]
    return _read_model((source / _WEIGHTS).data(), weights + assets)


def _read_model(data: Data, other_files: list[str]) -> Checkpoint:
    weights = [name for name in other_files if _WEIGHT_FILE.fullmatch(name)]
    if assets := [name for name in other_files if not _WEIGHT_FILE.fullmatch(name)]:
        note(f"The model's other files were left out: {some(assets, 5)}.", loss=True)
    partial = f"It has more weights in {some(weights, 5)}." if weights else None
    return _checkpoint(read_hdf5(data), data, partial)


def _other_shards(file: Location, found: Hdf5) -> str | None:
    """A sentence on the shards that `file` is one of; None if it is whole. A number may just as well be an epoch."""
    if (named := _SHARD.fullmatch(file.name)) is None:
        return None
    index = file.parent / f"{named['stem']}.weights.json"
    if index.is_file() and file.name in (shards := _listed_shards(index)):
        return f"It is one of the {len(shards)} shards that {index.name} lists." if len(shards) > 1 else None
    second = file.parent / f"{named['stem']}_00001.weights.h5"
    has_second = int(named["number"]) == 0 and second.head.startswith(MAGIC)
    if _is_later_shard(found) or (has_second and _is_later_shard(read_hdf5(second.data()))):
        return f"It is one shard, and the index {index.name} that lists the others is missing."
    return None


def _listed_shards(index: Location) -> set[str]:
    match read_json(index):
        case {"weight_map": dict(layers)}:
            names = [name for files in layers.values() for name in (files if isinstance(files, list) else [files])]
            if all(isinstance(name, str) for name in names):
                return set(names)
    raise Damaged(f"{index} has no weight_map of layers to files")


def _is_later_shard(found: Hdf5) -> bool:
    """Keras gives each layer a group `vars`. The model's own comes first, so only a first shard has it."""
    return "vars" not in found.top_names and any("vars" in path for path in Checkpoint.from_tree(found.tree))

"""Where Keras keeps weights: in one HDF5 file or in shards, alone or inside a `.keras` archive or its directory.

Shards are files `STEM_00000.weights.h5` and so on, with an index `STEM.weights.json` whose `weight_map` gives one shard
or several for each layer's group. transformers has `tf_model-00001-of-00002.h5` and so on, with an index
`tf_model.h5.index.json` that gives the shard of each variable.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ckport import Checkpoint, Damaged, Data, Location, Metadata, check_limit, note
from ckport.text import some

from ...messages import within
from ...zip_reader import Archive, first_name
from ..common.json_file import parse_json
from ..common.nesting import tree_of
from ..common.trailing_bytes import note_tail, with_tail
from ..hub.names import index_names, is_index, shard_position, suffix_of, whole_name
from .hdf5 import MAGIC, Attributes, Hdf5, read_hdf5

_WEIGHTS, _INDEX, _CONFIG, _METADATA = "model.weights.h5", "model.weights.json", "config.json", "metadata.json"
_WEIGHT_FILE = re.compile(r".*\.weights\.(h5|npz|json)")
_SHARD = re.compile(r"(?P<stem>.*)_(?P<number>[0-9]{5})\.weights\.h5")


@dataclass(frozen=True)
class Saved:
    """A model's weights, and what its files say about them. Names are paths in HDF5, joined by `/`."""

    datasets: dict[str, Any]
    groups: dict[str, Attributes]
    config: Data | None = None  # the architecture, as JSON
    partial: str | None = None
    #: For each file that has bytes after its end: the file, those bytes, and what came before them.
    tails: list[tuple[Data, Data, str]] = field(default_factory=list)

    def checkpoint(self, names: dict[str, str], record: str | None) -> Checkpoint:
        """The datasets, each under the path that `names` gives for it, or else under its own."""
        tree = tree_of((names.get(name, name).split("/"), value) for name, value in self.datasets.items())
        details = {key: value for key, value in self.groups[""].items() if key == "keras_version"}
        ckpt = Checkpoint.from_tree(tree, metadata=Metadata(details=details, partial=self.partial, record=record))
        for file, tail, first in self.tails:
            ckpt = with_tail(ckpt, file, tail, first)
        return ckpt


def is_saved(source: Location) -> bool:
    if source.is_dir():
        return _is_unpacked(source) or _only_index(source) is not None
    if source.head.startswith(MAGIC) or _is_index(source):
        return True
    first = first_name(source.head)
    is_likely = first in (_CONFIG, _METADATA) or _WEIGHT_FILE.fullmatch(first) or first.startswith("assets/")
    return bool(is_likely) and not {_WEIGHTS, _INDEX}.isdisjoint(Archive(source.data()).members)


def _is_unpacked(directory: Location) -> bool:
    return (directory / _METADATA).is_file() and ((directory / _WEIGHTS).is_file() or _is_index(directory / _INDEX))


def _is_index(file: Location) -> bool:
    has_name = file.name.endswith("weights.json") or (is_index(file.name) and suffix_of(file.name) == ".h5")
    return has_name and re.match(rb'\s*{\s*"(metadata|weight_map)"', file.head) is not None


def _only_index(directory: Location) -> Location | None:
    """The index, if a directory's weights are one set of shards."""
    names = [name for name in directory.names() if _WEIGHT_FILE.fullmatch(name) and not _SHARD.fullmatch(name)]
    return directory / names[0] if len(names) == 1 and _is_index(directory / names[0]) else None


def index_of(shard: Location) -> Location | None:
    """The index that lists a file. Without one, its number may just as well be an epoch."""
    name = _index_name(shard.name)
    if name is None or not _is_index(index := shard.parent / name):
        return None
    return index if shard.name in _groups_by_shard(index.data(), index.name) else None


def _index_name(shard: str) -> str | None:
    if named := _SHARD.fullmatch(shard):
        return f"{named['stem']}.weights.json"
    return index_names(whole_name(shard))[0] if shard_position(shard) and suffix_of(shard) == ".h5" else None


def read_saved(source: Location) -> Saved:
    if source.is_dir():
        index = None if _is_unpacked(source) else _only_index(source)
        return _read_directory(source) if index is None else read_saved(index)
    if _is_index(source):
        return _read_shards(source.name, lambda name: _data(source.parent / name))[0]
    if first_name(source.head):
        return _read_archive(source)
    found = read_hdf5(source.data())
    return replace(_saved(found, source.data()), partial=_other_shards(source, found))


def _saved(found: Hdf5, data: Data) -> Saved:
    return Saved(found.datasets, found.groups, tails=[(data, found.tail, "the HDF5 data")])


def _data(file: Location) -> Data | None:
    return file.data() if file.is_file() else None


def _read_archive(source: Location) -> Saved:
    archive = Archive(source.data())
    # Opening a member shows up a damaged name.
    files = [name for name in archive.files() if archive.open(name).size]
    saved = _read_model(files, lambda name: archive.open(name) if name in archive.members else None)
    return replace(saved, tails=[*saved.tails, (source.data(), archive.tail, "the first zip archive")])


def _read_directory(source: Location) -> Saved:
    """Unlike an archive, it may hold files that are not the model's."""
    weights = [name for name in source.names() if _WEIGHT_FILE.fullmatch(name)]
    assets = [f"assets/{name}" for name in (source / "assets").walk()]
    return _read_model(weights + assets, lambda name: _data(source / name))


def _read_model(files: list[str], find: Callable[[str], Data | None]) -> Saved:
    if (data := find(_WEIGHTS)) is not None:
        saved, used = _saved(read_hdf5(data), data), [_WEIGHTS]
    else:
        saved, used = _read_shards(_INDEX, find)
    others = [name for name in files if name not in (*used, _CONFIG, _METADATA)]
    weights = [name for name in others if _WEIGHT_FILE.fullmatch(name)]
    if assets := [name for name in others if name not in weights]:
        note(f"The model's other files were left out: {some(assets, 5)}.", loss=True)
    partial = f"It has more weights in {some(weights, 5)}." if weights else None
    return replace(saved, config=find(_CONFIG), partial=partial)


def _read_shards(index: str, find: Callable[[str], Data | None]) -> tuple[Saved, list[str]]:
    """The joined weights, and the files that they are in."""
    if (listing := find(index)) is None:
        raise Damaged(f"it has neither {_WEIGHTS} nor {index}")
    listed = _groups_by_shard(listing, index)
    shards = {name: data for name in listed if (data := find(name)) is not None}
    if missing := [name for name in listed if name not in shards]:
        raise Damaged(f"of the {len(listed)} shards that {index} lists, these are missing: {some(missing)}")
    joined, holders = Saved({}, {}), dict[str, str]()
    for shard, data in shards.items():
        found = _read_shard(data, shard, listed[shard])
        for name, value in found.datasets.items():
            if holders.setdefault(name, shard) != shard:
                raise Damaged(f"'{name}' is in both {holders[name]} and {shard}")
            joined.datasets[name] = value
        for name, attributes in found.groups.items():  # a layer's name is where it begins, maybe before its weights
            joined.groups.setdefault(name, {}).update(attributes)
        note_tail(found.tail, f"the HDF5 data in {shard}")
    for name in holders.keys() & joined.groups.keys():
        raise Damaged(f"'{name}' is a dataset in {holders[name]}, and a group in another shard")
    return joined, [index, *shards]


def _read_shard(data: Data, shard: str, listed: list[str]) -> Hdf5:
    with within(f"in {shard}"):
        found = read_hdf5(data)
    filled = {name.rpartition("/")[0] for name in found.datasets}

    def is_there(entry: str) -> bool:
        """transformers lists a variable by its full name, and most often stores it without the first scope."""
        return entry.strip("/") in filled or not found.datasets.keys().isdisjoint([entry, entry.partition("/")[2]])

    if lacking := [entry for entry in listed if not is_there(entry)]:
        raise Damaged(f"{shard} lacks {some(lacking)}, which the index puts there", remedy="It may be another save's.")
    return found


def _groups_by_shard(index: Data, name: str) -> dict[str, list[str]]:
    check_limit("header", index.size, f"bytes in {name}")
    match parse_json(index.read(), name):
        case {"weight_map": dict(groups)} if any(groups.values()):
            listed: dict[str, list[str]] = {}
            for group, shards in groups.items():
                for shard in shards if isinstance(shards, list) else [shards]:
                    if not isinstance(shard, str):
                        raise Damaged(f"{name} gives no file for '{group}'")
                    listed.setdefault(shard, []).append(group)
            return dict(sorted(listed.items()))
    raise Damaged(f"{name} has no weight_map of layers to files")


def _other_shards(file: Location, found: Hdf5) -> str | None:
    """A sentence on the shards that `file` is one of, though no index lists it; None if it is whole."""
    if (position := shard_position(file.name)) and file.name.startswith("tf_model-") and int(position[1]) > 1:
        return f"It is one shard, and no index {_index_name(file.name)} lists it with the others."
    if (named := _SHARD.fullmatch(file.name)) is None:
        return None
    second = file.parent / f"{named['stem']}_00001.weights.h5"
    has_second = int(named["number"]) == 0 and second.head.startswith(MAGIC)
    if _is_later_shard(found) or (has_second and _is_later_shard(read_hdf5(second.data()))):
        return f"It is one shard, and the index {named['stem']}.weights.json that lists the others is missing."
    return None


def _is_later_shard(found: Hdf5) -> bool:
    """Keras gives each layer a group `vars`. The model's own comes first, so only a first shard has it."""
    return "vars" not in found.groups and any(name.endswith("/vars") for name in found.groups)

"""One model's weights: a single file, or shards with an index whose `weight_map` gives each tensor's shard."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ckport import Checkpoint, Damaged, Error, Leaf, Location, Metadata, Path, Tensor, argument, note, quote_path

from ...messages import within
from ..common.json_file import read_json
from .names import Name, index_names, is_index, shard_position, whole_name

ReadFile = Callable[[Location], Checkpoint]
#: Takes the checkpoint, its file, and another name under which the same weights may lie.
WriteFile = Callable[[Checkpoint, Location, Location | None], None]

_RECORD = "ckport"
_LONGEST_NAME = 255
# torch.distributed.checkpoint puts this attribute in every safetensors file that it writes.
DCP_OFFSETS = "DCP_SHARDING_INFO"


class Index(NamedTuple):
    shards: dict[str, str]  # the file of each tensor
    record: str | None
    directory: Location

    @property
    def files(self) -> list[Location]:
        return [self.directory / name for name in dict.fromkeys(self.shards.values())]


def read_index(file: Location) -> Index:
    content = read_json(file)
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict) or not shards:
        raise Damaged(f"{file} has no weight_map of names to files")
    for key, shard in shards.items():
        if not isinstance(shard, str) or not 0 < len(shard) <= _LONGEST_NAME or not shard.isprintable():
            raise Damaged(f"{file} puts {key!r} in {shard!r:.80}, which is not the name of a file")
    facts = content.get("metadata")
    record = facts.get(_RECORD) if isinstance(facts, dict) else None
    return Index(shards, record if isinstance(record, str) else None, file.parent)


def find_index(file: Location) -> Location | None:
    """The index of a shard, or of the shards that stand for a single file."""
    indexes = (file.parent / name for name in index_names(whole_name(file.name)))
    return next((index for index in indexes if index.exists()), None)


def is_stray(shard: Location, index: Location) -> bool:
    """Whether a shard is left over from another save than the index beside it."""
    with suppress(Damaged):  # reading the index will report that
        return shard.exists() and shard.name not in read_index(index).shards.values()
    return False


def read(file: Location, read_file: ReadFile) -> Checkpoint:
    """The weights of an index or a single file."""
    if is_index(file.name):
        return _read_shards(file, read_file)
    ckpt = read_file(file)
    return ckpt.with_metadata(partial=ckpt.metadata.partial or _what_is_missing(file, ckpt))


def _what_is_missing(file: Location, ckpt: Checkpoint) -> str | None:
    if DCP_OFFSETS in ckpt.metadata.attributes:
        return "It is one rank's file from torch.distributed.checkpoint, and the rest of its tensors is in the others."
    position = shard_position(file.name)
    if position is None:
        return None
    number, count = map(int, position)
    is_padded = position[0].startswith("0")
    if number == count == 1 or not (is_padded or Name.of(file.name)):  # fold-1-of-5 is a whole model
        return None
    if (index := find_index(file)) is not None:
        return f"It is shard {number} of {count}, and the index {index.name} does not list it."
    expected = index_names(whole_name(file.name))[0]
    return f"It is shard {number} of {count}, and the index {expected} that lists the others is missing."


def _read_shards(file: Location, read_file: ReadFile) -> Checkpoint:
    index = read_index(file)
    shards = {name: read_part(file.parent / name, read_file) for name in dict.fromkeys(index.shards.values())}
    leaves: dict[Path, Leaf] = {}
    for key, name in index.shards.items():
        if (key,) not in shards[name]:
            raise Damaged(f"{file.parent / name} lacks {key!r}, which the index puts there")
        leaves[key,] = shards[name][key,]
    for name, shard in shards.items():
        for path in shard.keys() - leaves.keys():
            note(f"{quote_path(path)} is in {name} but not in the index. It was read all the same.")
        leaves |= {path: leaf for path, leaf in shard.items() if path not in leaves}
    first = next(iter(shards.values()))
    # DCP writes an index only where the tensors are whole, and its offsets would mark the result as one rank's file.
    attributes = {key: value for key, value in first.metadata.attributes.items() if key != DCP_OFFSETS}
    return Checkpoint(leaves, kinds=first.kinds, metadata=Metadata(attributes=attributes, record=index.record))


def read_part(file: Location, read_file: ReadFile) -> Checkpoint:
    """Read one of several files, so that damage says which."""
    with within(f"in {file}"):
        return read_file(file)


def split(ckpt: Checkpoint, most: int | None) -> list[list[Path]]:
    """Runs of tensors of at most `most` bytes, but for one that is larger. A tie stays inside one shard."""
    if most is None or len(ckpt) == 1:
        return [list(ckpt)]
    groups: list[list[Path]] = []
    homes: dict[Tensor, list[Path]] = {}
    used = 0
    for path, leaf in ckpt.items():
        if not isinstance(leaf, Tensor) or len(path) != 1 or not isinstance(path[0], str):
            raise Error(
                f"shards hold only tensors under flat names, and {quote_path(path)} is not one",
                remedy=f"Take the weights out with {argument('transforms', 'subtree PATH')}, "
                f"or flatten them with {argument('transforms', 'join .')}.",
            )
        if leaf not in homes:
            if not groups or used + leaf.nbytes > most:
                groups.append([])
                used = 0
            homes[leaf], used = groups[-1], used + leaf.nbytes
        homes[leaf].append(path)
    return groups


def write(ckpt: Checkpoint, file: Location, suffix: str, most: int | None, write_file: WriteFile) -> Location:
    """Write `file`, or shards of at most `most` bytes in its place. Returns the file that commits them."""
    groups = split(ckpt, most)
    if len(groups) == 1:
        write_file(ckpt, file, _other_name(file, file.name) if file.name.endswith(suffix) else None)
        return file
    if not file.name.endswith(suffix):
        raise Error(f"shards need a directory, or a name that ends in {suffix}.")
    shards: dict[Path, str] = {}
    for number, paths in enumerate(groups, 1):
        name = f"{file.name.removesuffix(suffix)}-{number:05}-of-{len(groups):05}{suffix}"
        shard = ckpt.replace({path: ckpt[path] for path in paths}).with_metadata(record=None)
        write_file(shard, file.parent / name, None)
        shards |= dict.fromkeys(paths, name)
    facts: dict[str, object] = {"total_size": sum(tensor.nbytes for tensor in ckpt.tensors.values())}
    if ckpt.metadata.record is not None:
        facts[_RECORD] = ckpt.metadata.record
    index = file.parent / index_names(file.name)[0]
    with index.create(instead_of=_other_name(index, file.name)) as out:
        content = {"metadata": facts, "weight_map": {path[0]: shards[path] for path in ckpt}}
        out.write(json.dumps(content, indent=2).encode() + b"\n")
    return index


def _other_name(new: Location, whole: str) -> Location:
    """Where the same weights may lie already: in one file, or in shards under any spelling of their index."""
    others = [new.parent / name for name in (whole, *index_names(whole)) if name != new.name]
    return next((other for other in others[1:] if other.destination.exists()), others[0])

"""Hugging Face's directory layout, for any format that holds flat names.

A directory has one weights file, or shards `STEM-00001-of-00003.SUFFIX` with an index `STEM.SUFFIX.index.json` whose
`weight_map` gives each tensor's shard. The other text files beside them are the model's companions.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from ckport import Checkpoint, Damaged, Error, Leaf, Location, Metadata, Path, Tensor, note, quote_path

from .json_file import read_json

_COMPANION = re.compile(
    r"(?!.*\.index\.).*\.(json|txt|model|py|md|jinja|tiktoken|spm|vocab|codes|ya?ml)", re.IGNORECASE
)
_RECORD = "ckport"


@dataclass(frozen=True)
class Hub:
    suffix: str
    stems: tuple[str, ...]  # in the order that the libraries look for them; the first is the one to write

    def weights(self, directory: Location) -> Location | None:
        """The index or the single file that `from_pretrained` would load."""
        names = set(directory.names())
        usual = (f"{stem}{self.suffix}{ending}" for stem in self.stems for ending in ("", ".index.json"))
        return next((directory / name for name in usual if name in names), None)

    def is_index(self, place: Location) -> bool:
        return re.fullmatch(rf".+{re.escape(self.suffix)}\.index(\.\w+)?\.json", place.name) is not None

    def claims(self, place: Location) -> bool:
        return self.is_index(place) or (not place.head and self.weights(place) is not None)

    def locate(self, place: Location) -> Location | None:
        """From a shard, an index, or the name that the shards would have as one file, to the whole."""
        shard = re.fullmatch(rf"(.+)-\d+-of-\d+({re.escape(self.suffix)})", place.name)
        if self.is_index(place):
            index = place
        elif shard or (place.name.endswith(self.suffix) and not place.exists()):
            index = place.parent / f"{shard[1] + shard[2] if shard else place.name}.index.json"
        else:
            return None
        if shard and place.exists() and not index.exists():
            note(f"{place} is one shard, and the index {index.name} that lists the others is missing.", loss=True)
        return None if not index.exists() else place.parent if index == self.weights(place.parent) else index

    def read(self, source: Location, read_file: Callable[[Location], Checkpoint]) -> Checkpoint:
        if not source.is_dir():
            return self._read_shards(source, read_file) if self.is_index(source) else read_file(source)
        weights = self.weights(source)
        if weights is None:
            raise Damaged(f"it holds no {self.stems[0]}{self.suffix}, and no index of shards")
        names = [name for name in source.names() if _COMPANION.fullmatch(name) and (source / name).is_file()]
        return self.read(weights, read_file).with_metadata(companions={name: (source / name).data() for name in names})

    def _read_shards(self, index: Location, read_file: Callable[[Location], Checkpoint]) -> Checkpoint:
        match read_json(index):
            case {"weight_map": dict(files)} as content if files and all(isinstance(f, str) for f in files.values()):
                pass
            case _:
                raise Damaged(f"{index} has no weight_map of names to files")
        shards = {name: _read_shard(index.parent / name, read_file) for name in dict.fromkeys(files.values())}
        leaves: dict[Path, Leaf] = {}
        for key, name in files.items():
            if (key,) not in shards[name]:
                raise Damaged(f"{index.parent / name} lacks '{key}', which the index puts there")
            leaves[key,] = shards[name][key,]
        for name, shard in shards.items():
            for path in shard.keys() - leaves.keys():
                note(f"{quote_path(path)} is in {name} but not in the index. It was read all the same.")
            leaves |= {path: leaf for path, leaf in shard.items() if path not in leaves}
        first, facts = next(iter(shards.values())), content.get("metadata")
        record = facts.get(_RECORD) if isinstance(facts, dict) else None
        metadata = Metadata(attributes=first.metadata.attributes, record=record if isinstance(record, str) else None)
        return Checkpoint(leaves, kinds=first.kinds, metadata=metadata)

    def write(
        self,
        ckpt: Checkpoint,
        target: Location,
        shard: int | None,
        is_step: bool,
        write_file: Callable[[Checkpoint, Location], None],
    ) -> Location:
        """Write one file or, if the target is a directory or `shard` is given, the layout. Returns the commit file."""
        may_be_directory = is_step or "." not in target.name
        if target.wants_directory or (may_be_directory and (shard or ckpt.metadata.companions)):
            _write_companions(ckpt, target)
            there = self.weights(target.destination)
            target /= f"{self.stems[0]}{self.suffix}" if there is None else there.name.removesuffix(".index.json")
        groups = _split(ckpt, shard) if shard is not None else []
        if len(groups) < 2:
            write_file(ckpt, target)
            return target
        if not target.name.endswith(self.suffix):
            raise Error(f"shards need a directory, or a name that ends in {self.suffix}.")
        files: dict[Path, str] = {}
        for number, paths in enumerate(groups, 1):
            name = f"{target.name.removesuffix(self.suffix)}-{number:05}-of-{len(groups):05}{self.suffix}"
            write_file(
                ckpt.replace({path: ckpt[path] for path in paths}).with_metadata(record=None), target.parent / name
            )
            files |= dict.fromkeys(paths, name)
        facts: dict[str, object] = {"total_size": sum(tensor.nbytes for tensor in ckpt.tensors.values())}
        if ckpt.metadata.record is not None:
            facts[_RECORD] = ckpt.metadata.record
        index = target.parent / f"{target.name}.index.json"
        with index.create() as out:
            content = {"metadata": facts, "weight_map": {path[0]: files[path] for path in ckpt}}
            out.write(json.dumps(content, indent=2).encode() + b"\n")
        return index


def _read_shard(file: Location, read_file: Callable[[Location], Checkpoint]) -> Checkpoint:
    try:
        return read_file(file)
    except Damaged as error:
        raise Damaged(f"in {file}, {error}") from error


def _split(ckpt: Checkpoint, most: int) -> list[list[Path]]:
    """Runs of tensors of at most `most` bytes, but for one that is larger. A tie stays inside one shard."""
    groups: list[list[Path]] = []
    homes: dict[Tensor, list[Path]] = {}
    used = 0
    for path, leaf in ckpt.items():
        if not isinstance(leaf, Tensor) or len(path) != 1 or not isinstance(path[0], str):
            if len(ckpt) == 1:
                return []
            raise Error(
                f"shards hold only tensors under flat names, and {quote_path(path)} is not one. "
                "Take the weights out with -t 'subtree PATH', or flatten them with -t 'join .'."
            )
        if leaf not in homes:
            if not groups or used + leaf.nbytes > most:
                groups.append([])
                used = 0
            homes[leaf], used = groups[-1], used + leaf.nbytes
        homes[leaf].append(path)
    return groups


def _write_companions(ckpt: Checkpoint, target: Location) -> None:
    for name, data in ckpt.metadata.companions.items():
        there = target.destination / name
        if not there.exists():
            with (target / name).create() as out:
                out.write(data)
        elif there.data().size != data.size or there.read() != data.read():
            note(f"{there} was left as it is, though the source's {name} differs.")

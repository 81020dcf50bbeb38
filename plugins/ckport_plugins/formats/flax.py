"""Flax's msgpack files, as `flax.serialization.to_bytes` writes them: every container is a map with string keys.

In a save on several hosts, the string `//GDAPlaceholder:PATH` stands for the zarr array `FILE_gda/PATH`.
transformers cuts a large model into several such files, and lists them in `flax_model.msgpack.index.json`.
"""

from contextlib import suppress

from ckport import Checkpoint, Damaged, Error, Format, Holds, Leaf, Location, Path, quote_path
from ckport.text import some

from .common.placeholders import GDA_PLACEHOLDER, missing_arrays
from .hub import shards
from .hub.names import is_index, shard_position, suffix_of
from .msgpack import DTYPES, holds_value, looks_like_msgpack, read_msgpack, write_msgpack
from .orbax.items import ARRAY_FILE, COMMITTED
from .orbax.stores import Store
from .orbax.zarr import Arrays

_SUFFIX, _GDA = ".msgpack", "_gda"
_DEEPEST_PART = 32


class Flax(Format):
    """Flax's msgpack, from before Linen to today. A step is named checkpoint_N, where restore_checkpoint finds it.

    The arrays that a save on several hosts left in checkpoint_N_gda/ are read with it.
    The format has no place for a structure record, so lists come back as maps keyed "0", "1".

    Example: ckport convert model.pkl run/ --to 'flax step=100 keep=2'
    """

    holds = Holds(dtypes=DTYPES, sep=None, bare_root=True, values=holds_value)

    def sniff(self, source: Location) -> bool:
        return looks_like_msgpack(source.head) or (_is_index(source) and source.is_file())

    def locate(self, source: Location) -> Location | None:
        if suffix_of(source.name) == _SUFFIX and (shard_position(source.name) or not source.exists()):
            index = shards.find_index(source)
            return None if index is None or shards.is_stray(source, index) else index
        above = source
        for _ in range(_DEEPEST_PART):
            if above.name.endswith(_GDA) and above.name != _GDA:
                file = above.parent / above.name.removesuffix(_GDA)
                is_part = above.is_dir() and self.sniff(file) and (above == source or source in self.files(file))
                return file if is_part else None
            above = above.parent
        return None

    def read(self, source: Location) -> Checkpoint:
        if _is_index(source):
            return _read_shards(source)
        ckpt = _tree(source)
        if missing_arrays(ckpt) is None:
            return ckpt
        names, directory = _global_arrays(ckpt), _gda_directory(source)
        if names and not directory.is_dir():
            return ckpt.with_metadata(partial=f"{missing_arrays(ckpt)} Flax looks for them in {directory}.")
        # The root's own array has no name, and is the directory itself.
        arrays = Arrays(Store(directory.parent), every_chunk=False)
        found = {path: arrays.open(f"{directory.name}/{name}".rstrip("/")) for path, name in names.items()}
        ckpt = ckpt.replace({**ckpt, **found})
        return ckpt.with_metadata(partial=missing_arrays(ckpt))

    def files(self, source: Location) -> list[Location]:
        if _is_index(source):
            with suppress(Error):  # a damaged index cannot show which files are its own
                return [source, *filter(Location.is_file, shards.read_index(source).files)]
            return [source]
        directory = _gda_directory(source)
        names: set[str] = set()
        if directory.is_dir():
            with suppress(Error):  # a damaged file cannot show that the directory is its own
                names = set(_global_arrays(_tree(source)).values())
        inside = [name for name in directory.walk() if _is_array_file(name, names)] if names else []
        return [source, *(directory / name for name in inside)]

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        with target.create() as out:
            write_msgpack(ckpt.to_nodes(), out)


def _tree(file: Location) -> Checkpoint:
    return Checkpoint.from_tree(read_msgpack(file.data(), file=file))


def _is_index(file: Location) -> bool:
    return is_index(file.name) and suffix_of(file.name) == _SUFFIX


def _read_shards(file: Location) -> Checkpoint:
    """Each shard is a nested tree, and the index joins its paths by "/"."""
    leaves: dict[Path, Leaf] = {}
    index = shards.read_index(file)
    for shard_file in index.files:
        shard = shards.read_part(shard_file, _tree)
        if twice := [path for path in shard if path in leaves]:
            raise Damaged(f"{quote_path(twice[0])} is both in {shard_file} and in another shard")
        leaves.update(shard)
    if lacking := index.shards.keys() - {"/".join(map(str, path)) for path in leaves}:
        raise Damaged(f"its shards lack {some(sorted(lacking))}, which the index lists")
    return Checkpoint(leaves)


def _gda_directory(file: Location) -> Location:
    return file.parent / f"{file.name}{_GDA}"


def _global_arrays(ckpt: Checkpoint) -> dict[Path, str]:
    """The name of each in the _gda directory."""
    texts = ((path, leaf) for path, leaf in ckpt.items() if type(leaf) is str)
    return {path: text.removeprefix(GDA_PLACEHOLDER) for path, text in texts if text.startswith(GDA_PLACEHOLDER)}


def _is_array_file(name: str, arrays: set[str]) -> bool:
    starts = [0, *(at + 1 for at, letter in enumerate(name) if letter == "/")]
    return name == COMMITTED or any(name[:at].rstrip("/") in arrays and ARRAY_FILE.fullmatch(name, at) for at in starts)

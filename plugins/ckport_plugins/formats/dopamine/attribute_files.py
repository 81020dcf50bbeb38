"""The replay buffer up to Dopamine 4.0: a gzipped `NAME_ckpt.N.gz` for each attribute, as .npy or as a pickle."""

from collections.abc import Mapping
from typing import Any

from ckport import Checkpoint, Damaged, Location, Registry, Tensor

from ...messages import within
from ..npy import MAGIC, holds_dtype, read_npy, write_npy
from ..pickle import Pickler, Protocol, read_pickle

_STORE = "$store$_"
_COUNTERS = ("add_count", "invalid_range")
_ESSENTIAL = (*(_STORE + name for name in ("observation", "action", "reward", "terminal")), *_COUNTERS)
_STANDARD = (*_COUNTERS, "episode_end_indices", "sum_tree")


def find(directory: Location, iteration: int) -> dict[str, Location]:
    """The file of each attribute. A subclass of the buffer may add any name."""
    ending = _file_name("", iteration)
    return {name.removesuffix(ending): directory / name for name in directory.names() if name.endswith(ending)}


def own_files(directory: Location, iteration: int) -> list[Location]:
    """Those that are certain to be the buffer's, as `backup_ckpt.3.gz` is not."""
    files = find(directory, iteration)
    return [file for name, file in files.items() if name.startswith(_STORE) or name in _STANDARD]


def read(directory: Location, iteration: int, registry: Registry) -> dict[str, Any]:
    return {name: _read_attribute(file, registry) for name, file in find(directory, iteration).items()}


def check_complete(buffer: Mapping[str, Any], bundle: Location) -> None:
    """Refuse a part of Dopamine's own buffer. One of another class has none of its arrays."""
    missing = [name for name in _ESSENTIAL if name not in buffer]
    if missing and len(missing) < len(_ESSENTIAL):
        raise Damaged(f"its replay buffer lacks {missing[0]}_{bundle.name}.gz", remedy="Pass replay=false to skip it.")


def write(buffer: Mapping[str, Any], directory: Location, iteration: int, protocol: Protocol) -> None:
    for name, value in buffer.items():
        with (directory / _file_name(name, iteration)).create(compress="gz") as out:
            if isinstance(value, Tensor) and holds_dtype(value.dtype):
                write_npy(value, out)
            else:
                Pickler(out, protocol).dump(Checkpoint.from_tree(value))


def _file_name(attribute: str, iteration: int) -> str:
    return f"{attribute}_ckpt.{iteration}.gz"


def _read_attribute(file: Location, registry: Registry) -> Any:
    view = file.decompressed
    with within(f"in {file}"):
        if view.head.startswith(MAGIC):
            return read_npy(view.data(), registry)
        return read_pickle(view.data(), registry, file=file).to_nodes()

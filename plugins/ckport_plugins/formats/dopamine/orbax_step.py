"""The replay buffer of Dopamine 4.1: the step `N/` of a CheckpointManager, with the file `replay/checkpoint.msgpack`.

The file is one map. Its `memory` has a list for each transition, with frames that are compressed one by one, and its
`sampling_distribution` two entries for each. A usual buffer would be millions of leaves. So an entry that is a
container stays encoded, as the uint8 tensor `NAME.msgpack`, and streams like any other.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ckport import Damaged, Data, Error, Location, Tensor, check_limit

from ...messages import within
from ..msgpack import read_msgpack, write_msgpack

_ITEM, _CONTENT = "replay", "replay/checkpoint.msgpack"
#: Orbax takes a step on an object store for unfinished without these. The step's own comes last.
_COMMITS = ("replay/commit_success.txt", "commit_success.txt")
_FILES = (*reversed(_COMMITS), "_CHECKPOINT_METADATA", _CONTENT)
_ENCODED = ".msgpack"
_CONTAINER_TAGS = {*range(0x80, 0xA0), *range(0xDC, 0xE0)}  # the first bytes of msgpack's maps and arrays


def exists(directory: Location, iteration: int) -> bool:
    return (directory / f"{iteration}/{_ITEM}").is_dir()


def own_files(directory: Location, iteration: int) -> list[Location]:
    """No others that lie in the step, and none of a step that is something else."""
    if not exists(directory, iteration):
        return []
    return [file for name in _FILES if (file := directory / f"{iteration}/{name}").is_file()]


def own_entries(directory: Location, iteration: int) -> list[Location]:
    """The step itself if it holds nothing else, since Orbax would take its empty directory for a step."""
    step, files = directory / str(iteration), own_files(directory, iteration)
    return [step] if files and set(step.walk()) <= set(_FILES) else files


def holds(buffer: Mapping[str, Any]) -> bool:
    """Whether a buffer is of this kind."""
    return any(str(name).endswith(_ENCODED) for name in buffer)


def read(directory: Location, iteration: int) -> dict[str, Any]:
    file = directory / f"{iteration}/{_CONTENT}"
    data, buffer = file.data(), {}
    with within(f"in {file}"):
        for name, value in _entries(data):
            if value.read(0, 1)[0] in _CONTAINER_TAGS:
                buffer[name + _ENCODED] = Tensor("uint8", (value.size,), value)
            else:
                buffer[name] = read_msgpack(value)
        if not holds(buffer):
            raise Damaged("there are no transitions")
    return buffer


def write(buffer: Mapping[str, Any], directory: Location, iteration: int) -> None:
    from msgpack import Packer

    step, packer = directory / str(iteration), Packer()
    with (step / _CONTENT).create() as out:
        out.write(packer.pack_map_header(len(buffer)))
        for name, value in buffer.items():
            out.write(packer.pack(str(name).removesuffix(_ENCODED)))
            if str(name).endswith(_ENCODED) and isinstance(value, Tensor) and value.dtype == "uint8":
                out.write_tensor(value)
            elif isinstance(value, Tensor | dict):
                raise Error(
                    f"'replay/{name}' is neither a plain value nor encoded msgpack", remedy="Leave it as it was read."
                )
            else:
                write_msgpack(value, out)
    for name in _COMMITS:
        with (step / name).create() as out:
            out.write(b"Checkpoint commit was successful")


def _entries(data: Data) -> Iterator[tuple[str, Data]]:
    """The name and the encoded value of each entry. Finding where one ends takes a pass over it."""
    from msgpack import OutOfData, Unpacker, UnpackException

    unpacker = Unpacker(data.open(), max_buffer_size=0)  # no limit: a sum tree is one item of any size

    def next_item() -> Data:
        start = unpacker.tell()
        unpacker.skip()
        return data.slice(start, unpacker.tell())

    try:
        count = unpacker.read_map_header()
        check_limit("leaves", min(count, data.size), "leaves")
        for _ in range(count):
            name = read_msgpack(next_item())
            if not isinstance(name, str):
                raise Damaged("a key is not a name")
            yield name, next_item()
    except OutOfData:
        raise Damaged("it is cut short") from None
    except (UnpackException, ValueError) as error:
        raise Damaged("it is not a msgpack map") from error
    if left := data.size - unpacker.tell():
        raise Damaged(f"it has {left:,} bytes after its end")

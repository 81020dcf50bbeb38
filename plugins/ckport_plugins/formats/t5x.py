"""T5X's checkpoints, from which Orbax's first layout descends.

`checkpoint_N/checkpoint` is Flax's msgpack of `{"version": 3, "optimizer": {"target": …, "state": {"step": …,
"param_states": …}}}`. In place of a partitioned array it has a TensorStore spec, which names a zarr directory beside
it. Version 2 differs only in that those directories hold bfloat16 as uint16.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ckport import Checkpoint, Error, Format, Holds, Kind, Location, Node, Path, Tensor, argument, note
from ckport.text import some

from ..tensors import integer, scalar
from .common.placeholders import path_in_spec
from .common.resuming import note_if_relabelled
from .msgpack import DTYPES, holds_value, read_msgpack, write_msgpack
from .orbax import Encoding, Orbax
from .orbax.arrays import write_arrays
from .orbax.stores import Store
from .orbax.tree import AGGREGATE, METADATA, array_name, name_in_spec
from .orbax.zarr import Arrays

_VERSION, _UINT16_VERSION = 3, 2
_DATASET = "train_ds"  # how the files of the input pipeline's state start
_LARGEST_INLINE = 1 << 16  # every host reads all of the msgpack file
#: The dtypes that even T5X's first TensorStore has. It refuses uint16 there, taking it for version 2's bfloat16.
_ZARR_DTYPES = {"bfloat16", "float16", "float32", "float64", "int8", "uint8", "int16", "int32", "uint32", "int64"}
_DIRECTORY_NAME = re.compile(r"(target|state)\.[\w.+=-]{0,240}[\w+=-]", re.ASCII)


class T5x(Format):
    """A T5X checkpoint: the weights are at optimizer/target, and the step and the slots at optimizer/state.

    A tree of bare weights, or one of target and state, is moved there.

    Example: ckport convert params.msgpack run/ --to 't5x step=1000'
    """

    holds = Holds(dtypes=DTYPES, sep=None, values=holds_value, directory=True)

    def sniff(self, source: Location, base: Checkpoint) -> bool:
        has_tree = type(base.get(("version",))) is int and "target" in base.children(("optimizer",))
        return has_tree and (source / AGGREGATE).is_file() and not (source / METADATA).is_file()

    def read(self, source: Location, base: Checkpoint) -> Checkpoint:
        if not self.sniff(source, base):
            raise Error("it is Orbax's, and not T5X's", remedy=f"Leave out {argument('src_format')}.")
        if dataset := [name for name in source.names() if name.startswith(_DATASET)]:
            note(f"The state of the input pipeline was left out: {some(dataset)}.", loss=True)
        file, arrays = source / AGGREGATE, Arrays(Store(source), every_chunk=False)
        corrected: dict[Path, Tensor] = {}
        for path, place in _specs(read_msgpack(file.data(), file=file), ()):
            if (tensor := base.tensors.get(path)) is None:  # Orbax makes a Python number of a 0-d array
                tensor = corrected[path] = arrays.open(name_in_spec(place, path))
            if tensor.dtype == "uint16" and base.get(("version",)) == _UINT16_VERSION:
                corrected[path] = tensor.view("bfloat16")
        return base.replace({**base, **corrected}) if corrected else base

    def files(self, source: Location) -> list[Location]:
        return Orbax().files(source)

    def prepare(self, ckpt: Checkpoint, target: Location, *, step: int | float | None = None) -> Checkpoint:
        if step is not None and not (isinstance(step, int) and 0 <= step < 1 << 31):
            raise Error(f"T5X finds only whole steps from 0 up, not {step}", remedy="Pass another with step=.")
        optimizer = _optimizer(ckpt)
        state = optimizer.setdefault("state", Node())
        if type(state) is not Node:
            raise Error("its 'state' is not a container", remedy=f"Rename it with {argument('transforms')}.")
        state.setdefault("param_states", Node())
        own = integer(state.get("step"))
        if step is None:
            step = own if own is not None else integer(ckpt.metadata.step) or 0
        note_if_relabelled(own, step)
        if own != step or type(state["step"]) is not Tensor:
            state["step"] = scalar(step, "int32" if abs(step) < 1 << 31 else "int64")
        return Checkpoint.from_tree({"version": _VERSION, "optimizer": optimizer}, metadata=ckpt.metadata)

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        apart = _stored_apart(ckpt)
        if apart:
            write_arrays({name: ckpt.tensors[path] for path, name in apart.items()}, target, Encoding(ocdbt=False))
        tree = ckpt.to_nodes()
        for path, name in apart.items():
            parent = tree
            for key in path[:-1]:
                parent = parent[key]
            parent[path[-1]] = _spec(name, ckpt.tensors[path])
        with (target / AGGREGATE).create() as out:
            write_msgpack(tree, out)


def _specs(value: Any, path: Path) -> Iterator[tuple[Path, str]]:
    if (place := path_in_spec(value)) is not None:
        yield path, place
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from _specs(child, (*path, key))


def _optimizer(ckpt: Checkpoint) -> Node:
    """The part of a tree that T5X restores, with the weights at `target`."""
    root, top = ckpt.to_nodes(), set(ckpt.children())
    if top <= {"version", "optimizer"} and "target" in ckpt.children(("optimizer",)):
        return Node(Kind(), root["optimizer"])
    if "target" in top and top <= {"target", "state", "flax_mutables"}:
        return Node(Kind(), root)
    note("The whole tree was treated as the weights, and put at optimizer/target.")
    return Node(Kind(), {"target": root})


def _stored_apart(ckpt: Checkpoint) -> dict[Path, str]:
    """The directory of each large array. One that cannot have its own stays in the msgpack file, which T5X allows."""
    names = {
        path: array_name(path[1:])
        for path, tensor in ckpt.tensors.items()
        if tensor.nbytes > _LARGEST_INLINE and tensor.dtype in _ZARR_DTYPES
    }
    users = Counter(name.lower() for name in names.values())  # some file systems ignore case
    return {path: name for path, name in names.items() if users[name.lower()] == 1 and _DIRECTORY_NAME.fullmatch(name)}


def _spec(name: str, tensor: Tensor) -> dict[str, Any]:
    # T5X's loader deletes `chunks` and `compressor`, so both must be there. It changes the driver for gs:// itself.
    metadata = {"chunks": list(tensor.shape), "compressor": None, "shape": list(tensor.shape)}
    return {"driver": "zarr", "dtype": tensor.dtype, "kvstore": {"driver": "file", "path": name}, "metadata": metadata}

"""Keras's weights. A path is a dataset's path in HDF5, unless the model's own names are asked for."""

from typing import Literal

from ckport import Checkpoint, Context, Error, Format, Holds, Location, dtypes

from ..common.string_arrays import string_shapes, with_string_arrays
from .files import Saved, index_of, is_saved, read_saved
from .hdf5_writing import can_store, write_hdf5
from .names import model_names
from .writing import WEIGHTS_SUFFIX, plan_groups, with_file_names

_RECORD = "ckport"  # an attribute of the root


class Keras(Format):
    """Keras weights, from .h5, .weights.h5, their shards, a .keras archive or its unpacked directory.

    Paths are those in HDF5, such as layers/dense/vars/0. With names=model they are the author's, such as fc1/kernel.
    A .weights.h5 is written for Keras 3, from either kind of name if a template that the model has saved is given.
    Any other .h5 has the layout of Keras 2 and of tf_model.h5.

    Example: ckport convert model.keras weights.safetensors --from names=model -t 'drop optimizer'
    """

    holds = Holds(
        dtypes=dtypes.STANDARD | {"bfloat16"},
        sep="/",
        splits=True,
        values=lambda value: isinstance(value, bytes) and can_store(value),
        record=True,
    )

    def sniff(self, source: Location) -> bool:
        return is_saved(source)

    def locate(self, source: Location) -> Location | None:
        return index_of(source) if source.is_file() else None

    def read(self, source: Location, *, names: Literal["file", "model"] = "file") -> Checkpoint:
        saved = read_saved(source)
        record = saved.groups[""].get(_RECORD)
        renamed = model_names(saved) if names == "model" else {}
        return saved.checkpoint(renamed, record if isinstance(record, str) else None)

    def prepare(self, ckpt: Checkpoint, target: Location, context: Context) -> Checkpoint:
        if target.name.lower().endswith((".keras", ".weights.json")):
            raise Error(
                "ckport writes Keras's weights as one file, without the architecture",
                remedy=f"End the name in {WEIGHTS_SUFFIX}, and load it with load_weights.",
            )
        template = _saved_as(context.like) or _saved_as(ckpt)
        if template is not None:
            ckpt = with_file_names(ckpt, template)
        groups = plan_groups(ckpt, target.name, template)
        return ckpt.with_metadata(details={"groups": groups, "strings": string_shapes(ckpt)})

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        write_keras(ckpt, target)


def write_keras(ckpt: Checkpoint, file: Location, instead_of: Location | None = None) -> None:
    groups, record = ckpt.metadata.details["groups"], ckpt.metadata.record
    root = {key: value for key, value in groups.get("", {}).items() if key != _RECORD}
    groups = groups | {"": root if record is None else root | {_RECORD: record}}
    with file.create(instead_of=instead_of) as out:
        write_hdf5(with_string_arrays(ckpt, ckpt.metadata.details["strings"]), groups, out)


def _saved_as(ckpt: Checkpoint | None) -> Saved | None:
    """What the Keras file that a checkpoint was read from says about its model."""
    if ckpt is None or ckpt.metadata.format != "keras" or (source := ckpt.metadata.source) is None:
        return None
    return read_saved(source) if source.exists() and is_saved(source) else None

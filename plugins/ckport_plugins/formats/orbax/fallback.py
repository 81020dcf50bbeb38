"""TensorStore, for a codec or an OCDBT version that is not read directly.

Every spec is made here. None comes from a file, which could name any path or host in it.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from ckport import Damaged, Data, Error, Location, Tensor

_UPGRADE = "Upgrade tensorstore."


def decode_chunk(description: dict[str, Any], packed: Data, what: str) -> Iterator[bytes]:
    """The elements of a chunk, which is put in memory as the only one of an array. It is held whole."""
    import tensorstore

    if description["zarr_format"] == 2:
        shape = description["chunks"]
        driver, name, key = "zarr", ".zarray", ".".join("0" * len(shape)) or "0"
        changes: dict[str, Any] = {"dimension_separator": "."}
    else:
        shape = description["chunk_grid"]["configuration"]["chunk_shape"]
        driver, name, key = "zarr3", "zarr.json", "c" + "/0" * len(shape)
        changes = {"chunk_key_encoding": {"name": "default"}}
    store = tensorstore.KvStore.open({"driver": "memory"}).result()
    store[name] = json.dumps({**description, **changes, "shape": shape})
    store[key] = packed.read()
    try:
        array = tensorstore.open({"driver": driver}, kvstore=store, read=True).result()
    except ValueError as error:
        raise Error(f"{what} has an encoding that is not known ({_cause(error)})", remedy=_UPGRADE) from error
    try:
        elements = array.read().result()
    except ValueError as error:
        raise Damaged(f"{what} does not decode ({_cause(error)})") from error
    yield from Tensor.from_array(elements).data.chunks()


def ocdbt_lookup(databases: list[Location]) -> Callable[[str], Data | None]:
    """The values of OCDBT stores on the local disk, where TensorStore refuses a file name that leads outside."""
    if "://" in str(databases[0]):
        raise Error(
            "its OCDBT index has a version that is read only on a local disk", remedy="Copy the checkpoint there."
        )
    import tensorstore

    def read(store: Any, key: str) -> Any:
        try:
            return store.read(key).result()
        except ValueError as error:
            raise Error(f"its OCDBT index is not understood ({_cause(error)})", remedy=_UPGRADE) from error

    bases = [{"driver": "file", "path": os.path.abspath(os.path.expanduser(str(each))) + "/"} for each in databases]
    stores = [tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result() for base in bases]

    def get(key: str) -> Data | None:
        found = (result for store in stores if (result := read(store, key)).state == "value")
        return next((Data.spool([result.value]) for result in found), None)

    return get


def _cause(error: Exception) -> str:
    return re.split(r" \[[a-z_ ]+=", str(error))[0]  # the rest is the whole spec, and places in TensorStore's source

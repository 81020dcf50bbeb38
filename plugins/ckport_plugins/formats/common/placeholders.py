"""What Flax, T5X and Orbax leave in a msgpack tree in place of an array that is stored in other files."""

from ckport import Checkpoint, Path

from ...messages import listed

GDA_PLACEHOLDER = "//GDAPlaceholder:"
_PREFIXES = (GDA_PLACEHOLDER, "PLACEHOLDER://", "AGGREGATED://")
_DRIVERS = ("zarr", "zarr3", "n5")


def path_in_spec(value: object) -> str | None:
    """Where a TensorStore spec says that its zarr array lies; None for any other value."""
    match value:
        case {"driver": "zarr", "kvstore": _, "path": str(place)}:  # before TensorStore 0.1.14, and T5X on GCS
            return place.rstrip("/")
        case {"driver": "zarr", "kvstore": {"path": str(place)} | str(place)}:
            return place.rstrip("/")
    return None


def missing_arrays(ckpt: Checkpoint) -> str | None:
    """A sentence on the arrays that the tree only refers to; None if there are none."""
    if not any(type(leaf) is str and (leaf.startswith(_PREFIXES) or leaf in _DRIVERS) for leaf in ckpt.values()):
        return None  # without making a path for each of perhaps millions of values
    paths = []
    for path, leaf in ckpt.items():
        if type(leaf) is str and leaf.startswith(_PREFIXES):
            paths.append(path)
        elif type(leaf) is str and leaf in _DRIVERS and _is_driver_of_spec(ckpt, path):
            paths.append(path[:-1])
    return f"It has only references to {listed(paths, 5)}, whose data is in other files." if paths else None


def _is_driver_of_spec(ckpt: Checkpoint, path: Path) -> bool:
    """A TensorStore spec names a driver and a key-value store."""
    return path[-1:] == ("driver",) and "kvstore" in ckpt.children(path[:-1])

"""What a format tells the core about itself."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from .._ir.tree import DICT, Kind
from .._storage.location import Location

#: Grows when the plugin interface gains something. A plugin that needs a newer one sets `CKPORT_CONTRACT`.
CONTRACT = 1


@dataclass(frozen=True, kw_only=True)
class Holds:
    """What a format can hold. The core hands its writer only that, and records or reports the rest.

    The defaults describe the simplest format: tensors of any dtype under flat string names.
    """

    #: The dtypes that it can record, or a test for one; None for all. Any other is refused.
    dtypes: Collection[str] | Callable[[str], bool] | None = None
    zero_size: bool = True  # tensors with no elements; refused if False
    #: Joins the parts of a path into one name. None for a format that nests.
    sep: str | None = "."
    splits: bool = False  # its reader splits names at `sep` again
    #: For a format that nests: the kind that a container is written as.
    kind: Callable[[Kind], Kind] = lambda kind: DICT
    #: Its own loader gives classes back, so a class that is written as something else is a loss.
    classes: bool = False
    int_keys: bool = False  # in dicts
    bare_root: bool = False  # a root that is not a container
    #: For a format that nests: the types of plain value that it can hold, or a test for one value.
    values: Collection[type] | Callable[[object], bool] = ()
    ties: bool = False
    record: bool = False  # it stores `metadata.record` where its own loader does not look, and reads it back
    attributes: bool = False  # it stores `metadata.attributes`
    directory: bool = False  # its target may be a directory


@dataclass(frozen=True)
class Step:
    """One checkpoint of a run directory."""

    number: int | float | None  # None if only the content can tell
    location: Location  # what the format's `read` is given
    #: The files and directories that pruning removes, the one that commits them first. By default, `location`.
    files: tuple[Location, ...] = ()
    label: str | None = None  # such as "best"; steps with different labels are chosen and pruned apart
    series: str = ""  # the prefix; two series in one directory need `prefix=`

"""What a format implements, and what it tells the core about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error
from .._ir.tree import DICT, Kind

if TYPE_CHECKING:
    from .._io.location import Location


def as_dict(kind: Kind) -> Kind:
    return DICT


@dataclass(frozen=True, kw_only=True)
class Holds:
    """What a format can hold. The core hands its writer only that, and records or reports the rest.

    The defaults describe the simplest format: tensors of any dtype under flat string names.
    """

    #: The dtypes that it can record, or a test for one; None for all. Any other is refused.
    dtypes: Collection[str] | Callable[[str], bool] | None = None
    zero_size: bool = True  # tensors with no elements; refused if False
    #: False if it keeps only the order of the tensors. Its writer is given a list of them, and its reader gives one.
    names: bool = True
    #: Joins the parts of a path into one name. None for a format that nests.
    sep: str | None = "."
    splits: bool = False  # its reader splits names at `sep` again
    #: For a format that nests: the kind that a container is written as.
    kind: Callable[[Kind], Kind] = as_dict
    #: Its own loader gives classes back, so a class that is written as something else is a loss.
    classes: bool = False
    int_keys: bool = False  # in dicts
    bare_root: bool = False  # a root that is not a container
    #: The types of plain value that it can hold, or a test for one value.
    values: Collection[type] | Callable[[object], bool] = ()
    ties: bool = False
    record: bool = False  # it stores `metadata.record` where its own loader does not look, and reads it back
    attributes: bool = False  # it stores `metadata.attributes`
    properties: bool = False  # it stores `metadata.properties`
    directory: bool = False  # its target may be a directory

    def __post_init__(self) -> None:
        if self.record and not self.names:
            raise Error("a format that stores the structure record keeps names there, so it cannot have names=False")


@dataclass(frozen=True)
class Step:
    """One checkpoint of a run directory."""

    number: int | float | None  # None if only the content can tell
    location: Location  # what the format's `read` is given
    #: The files and directories that pruning removes, the one that commits them first. By default, `location`.
    files: tuple[Location, ...] = ()
    label: str | None = None  # such as "best"; steps with different labels are chosen and pruned apart
    series: str = ""  # the prefix; two series in one directory need `prefix=`


class Format(ABC):
    """A checkpoint format. Only `read` is needed, and one instance serves all calls.

    A method's further parameters are its options, but for three that the core fills in: `context`, `step` and, in a
    format that refines another, `base`. With `@override` on each method, a type checker also catches a misspelt name.
    """

    holds: Holds = Holds()

    @abstractmethod
    def read(self, source: Location, /, *args: Any, **kwargs: Any) -> Checkpoint:
        """The checkpoint, with its tensors left in the file. Raises `Damaged` for a malformed one."""

    def sniff(self, source: Location, /, *args: Any, **kwargs: Any) -> bool:
        """Whether a file or directory is its own. Without this method, its magic or else its suffix decides."""
        raise NotImplementedError

    def locate(self, source: Location, /, *args: Any, **kwargs: Any) -> Location | None:
        """The checkpoint that a shard or a side file belongs to."""
        return None

    def files(self, source: Location, /, *args: Any, **kwargs: Any) -> Iterable[Location]:
        """The checkpoint's own files, which overwriting it removes. Without this method, those that `read` opened."""
        raise NotImplementedError

    def is_finished(self, source: Location, earlier: Iterable[Location], /, *args: Any, **kwargs: Any) -> bool:
        """Whether a step's save completed. `earlier` yields the steps before it, nearest first."""
        return True

    def prepare(self, ckpt: Checkpoint, target: Location, /, *args: Any, **kwargs: Any) -> Checkpoint:
        """The checkpoint to write. It sees the real destination and runs in a dry run too, so refusals belong here."""
        return ckpt

    def write(self, ckpt: Checkpoint, target: Location, /, *args: Any, **kwargs: Any) -> Location | None:
        """Create `target`, or files under or beside it. Returns the file that commits them, unless that is the last."""
        raise NotImplementedError

    def read_back(self, ckpt: Checkpoint, target: Location, /, *args: Any, **kwargs: Any) -> Checkpoint:
        """What to verify, where `read` of the target is not that."""
        raise NotImplementedError


class RunLayout(Protocol):
    """How the steps of a run lie in its directory. A format that has this method gets the directory as its target."""

    def steps(self, directory: Location, /, *args: Any, **kwargs: Any) -> Iterable[Step]:
        """Each step, the preferred one first; none if the directory is not in this layout."""

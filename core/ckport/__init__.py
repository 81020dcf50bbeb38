"""Open, reshape and convert machine-learning checkpoints without their framework.

The names here, `ckport.dtypes` and `ckport.testing` are the whole public API.
"""

from . import dtypes
from ._api import convert, diff, load, open, save, steps
from ._compare.result import Change, Diff
from ._errors import Damaged, Error
from ._ir.checkpoint import Checkpoint, Metadata
from ._ir.data import Data
from ._ir.paths import Path, Pattern, parse_path, path_text, quote_path
from ._ir.tensor import Tensor
from ._ir.tree import Empty, Kind, Leaf, Node, Opaque
from ._limits import check_limit, limit
from ._notes import Note, note
from ._pipeline.context import Context
from ._pipeline.report import Report
from ._pipeline.transforming import Transform
from ._plugins.contract import Holds, Step
from ._plugins.registry import Registry, hookimpl
from ._plugins.specs import Size
from ._storage.location import Location
from ._storage.output import Output

__version__ = "0.1.0"

__all__ = [
    "Change",
    "Checkpoint",
    "Context",
    "Damaged",
    "Data",
    "Diff",
    "Empty",
    "Error",
    "Holds",
    "Kind",
    "Leaf",
    "Location",
    "Metadata",
    "Node",
    "Note",
    "Opaque",
    "Output",
    "Path",
    "Pattern",
    "Registry",
    "Report",
    "Size",
    "Step",
    "Tensor",
    "Transform",
    "check_limit",
    "convert",
    "diff",
    "dtypes",
    "hookimpl",
    "limit",
    "load",
    "note",
    "open",
    "parse_path",
    "path_text",
    "quote_path",
    "save",
    "steps",
]

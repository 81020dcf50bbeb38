"""Open, reshape and convert machine-learning checkpoints without their framework.

The names here, `ckport.dtypes`, `ckport.text` and `ckport.testing` are the whole public API.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import dtypes, text
from ._contract.commands import Command
from ._contract.formats import Format, Holds, RunLayout, Step
from ._contract.frameworks import Framework
from ._contract.registry import Registry, hookimpl
from ._contract.specs import Size
from ._contract.stores import Member, Stat, Store, StoreReader, StoreWriter
from ._ir.checkpoint import Checkpoint, Metadata
from ._ir.data import Data
from ._ir.errors import Damaged, Error
from ._ir.limits import check_limit, limit
from ._ir.notes import Note, argument, note
from ._ir.paths import Path, parse_path, path_text, quote_path
from ._ir.patterns import Pattern
from ._ir.tensor import Tensor
from ._ir.tree import Empty, Kind, Leaf, Node, Opaque

if TYPE_CHECKING:
    from ._api import convert, diff, load, open, save, steps
    from ._engine.comparing.result import Change, Diff
    from ._engine.context import Context
    from ._engine.conversion import Conversion, Input
    from ._engine.report import Report
    from ._engine.transforming import Transform
    from ._io.location import Location
    from ._io.output import Output
else:
    # Registering a plugin, or showing the help, needs none of these.
    _LAZY = {
        **dict.fromkeys(("convert", "diff", "load", "open", "save", "steps"), "._api"),
        **dict.fromkeys(("Change", "Diff"), "._engine.comparing.result"),
        **dict.fromkeys(("Conversion", "Input"), "._engine.conversion"),
        "Context": "._engine.context",
        "Report": "._engine.report",
        "Transform": "._engine.transforming",
        "Location": "._io.location",
        "Output": "._io.output",
    }

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'ckport' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_LAZY[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


__version__ = "0.2.0"

__all__ = [
    "Change",
    "Checkpoint",
    "Command",
    "Context",
    "Conversion",
    "Damaged",
    "Data",
    "Diff",
    "Empty",
    "Error",
    "Format",
    "Framework",
    "Holds",
    "Input",
    "Kind",
    "Leaf",
    "Location",
    "Member",
    "Metadata",
    "Node",
    "Note",
    "Opaque",
    "Output",
    "Path",
    "Pattern",
    "Registry",
    "Report",
    "RunLayout",
    "Size",
    "Stat",
    "Step",
    "Store",
    "StoreReader",
    "StoreWriter",
    "Tensor",
    "Transform",
    "argument",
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
    "text",
]

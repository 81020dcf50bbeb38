"""From what a pickle made to a checkpoint: each record becomes a registered type's data, or else its fields."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ckport import (
    Checkpoint,
    Error,
    Kind,
    Metadata,
    Node,
    Opaque,
    Registry,
    Tensor,
    argument,
    check_limit,
    dtypes,
    limit,
    note,
)
from ckport.text import some

from ..common.trailing_bytes import with_tail
from .model_names import as_model
from .objects import DTYPE, container
from .omitted import note_omitted, paths_to
from .pieces import missing_part
from .rebuilt import rebuilt_array, wrapped_bytes
from .records import Global, Payload, Record, Unpickled

_CODE = re.compile(r"(\w+\.)*(cloudpickle|dill)\.|builtins\.getattr$|functools\.partial$|types\.(?!SimpleNamespace$)")

Builder = Callable[[Record], Any]
Names = Literal["file", "model"]


@dataclass(frozen=True)
class Options:
    """What the user may ask of any format that is a pickle inside."""

    names: Names = "file"
    nested: bool = False


DEFAULTS = Options()


def to_checkpoint(found: Unpickled, registry: Registry, options: Options = DEFAULTS) -> Checkpoint:
    """The checkpoint for what a `Machine` has loaded, and a note of whatever else is in the file."""
    return with_tail(to_tree(found, registry, options), found.data, found.tail, found.what)


def to_tree(found: Unpickled, registry: Registry, options: Options = DEFAULTS) -> Checkpoint:
    """The checkpoint for one pickle, whatever follows it."""
    builder = _TreeBuilder(registry, options)
    ckpt = Checkpoint.from_tree(found.root, expand=builder.expand, metadata=Metadata(record=found.structure))
    _note_rebuilt(found.root, builder.rebuilt, options.nested)
    note_omitted(found.root, (record for record in found.records if record not in builder.built))
    details = {"arrays_as_bytes": len(builder.rebuilt)} if builder.rebuilt and not options.nested else {}
    return ckpt.with_metadata(partial=missing_part(ckpt), details=details)


def _note_rebuilt(root: Any, rebuilt: list[Record], is_opened: bool) -> None:
    if not rebuilt:
        return
    paths = some([path or "the root" for path in paths_to(root, set(rebuilt))], 5)
    makers = some(sorted({record.name for record in rebuilt}))
    what = f"Arrays that {makers} rebuilds from bytes, a dtype and a shape"
    if is_opened:
        note(f"{what} were opened in C order: {paths}.")
    else:
        note(f"{what} stay bytes: {paths}. Pass {argument('src_format', 'nested=true')} to open them as tensors.")


class _TreeBuilder:
    def __init__(self, registry: Registry, options: Options) -> None:
        self.built: dict[Record, Any] = {}
        self.rebuilt: list[Record] = []  # arrays in a project's own form, whether or not they are opened
        self._options = options
        self._types, self._deepest = registry.pickle_types, limit("depth")
        self._families = sorted((name[:-1] for name in self._types if name.endswith("*")), key=len, reverse=True)
        self._builders: dict[str, list[Builder]] = {}

    def expand(self, value: Any) -> Any:
        if type(value) is Record:
            return self._unwrap(value)
        if type(value) is Payload:
            return self._payload(value)
        if type(value) is Global:
            module, _, name = value.name.rpartition(".")
            is_dtype = module in ("numpy", "jax.numpy") and name in dtypes.STANDARD
            return Node(DTYPE, {"name": name}) if is_dtype else Opaque(value.name)
        return value.expand() if hasattr(value, "expand") else NotImplemented

    def _payload(self, payload: Payload) -> str | bytes | Tensor:
        """Bytes that are too many for a plain value may be a checkpoint, which opens from where it lies."""
        size = payload.data.size
        if payload.type == "text" or size <= limit("header"):
            return payload.value()
        if not self._options.nested:
            raise Error(
                f"it has more than {limit('header'):,} bytes in one plain value",
                remedy=f"If they are a checkpoint, {argument('src_format', 'nested=true')} opens it. "
                "Otherwise, if you trust the file, raise CKPORT_MAX_HEADER.",
            )
        return Tensor(f"void{8 * size}", (), payload.data)

    def _unwrap(self, value: Any) -> Any:
        """One record may stand for another, as a Parameter does for its tensor, and that one for the first again."""
        depth = 0
        while type(value) is Record:
            if value not in self.built:
                self.built[value] = self._build(value)
            value, depth = self.built[value], depth + 1
            if depth > self._deepest:
                check_limit("depth", depth, "levels of nesting")
        return value

    def _build(self, record: Record) -> Any:
        if record.name not in self._builders:
            self._builders[record.name] = self._builders_of(record.name)
        for build in self._builders[record.name]:
            if (built := build(record)) is not NotImplemented:
                return built
        if _CODE.match(record.name):
            return Opaque("function")
        if self._options.nested and (content := wrapped_bytes(record)) is not None:
            return content
        if (tensor := rebuilt_array(record)) is not None:
            self.rebuilt.append(record)
            if self._options.nested:
                return tensor
            if tensor.nbytes > limit("header"):
                raise Error(
                    f"it has a {tensor} that {record.name} rebuilds from bytes, which are too many for a plain value",
                    remedy=f"Pass {argument('src_format', 'nested=true')} to open it as a tensor.",
                )
        if self._options.names == "model" and (seen := as_model(record)) is not NotImplemented:
            note("The metadata of variables and modules, such as their type or sharding, was not read.")
            return seen
        return container(False, record)

    def _builders_of(self, name: str) -> list[Builder]:
        if name not in self._types:
            return [self._types[f"{start}*"].load() for start in self._families if name.startswith(start)]
        known = self._types[name]
        if known.base == "namedtuple":
            return [partial(_namedtuple, Kind("namedtuple", name, known.fields))]
        return [partial(container, known.base == "dict")] if known.base else [known.load()]


def _namedtuple(kind: Kind, record: Record) -> Any:
    if len(record.args) != len(kind.fields) or record.state:
        return NotImplemented  # another version of the class, whose names are not known
    return Node(kind, zip(kind.fields, record.args, strict=True))

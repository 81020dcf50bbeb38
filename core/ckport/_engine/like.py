"""Holding a checkpoint against the model that will load it.

Paths, shapes and dtypes must agree. What formats do to everything else is forgiven: the kinds of container, 0 against
"0", fields against positions, a plain value against a 0-d tensor, and None against an empty container or nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._contract.registry import Registry
from .._ir import dtypes
from .._ir.checkpoint import Checkpoint, naming_tensors
from .._ir.errors import explaining
from .._ir.notes import collecting, note
from .._ir.paths import Path, untyped
from .._ir.tensor import Tensor
from .._ir.tree import Empty, Kind, Node, Opaque
from . import live
from .context import open_input
from .misfits import Misfits
from .operation import Operation
from .reading.parsing import read

#: In a template, an empty container that takes whatever the checkpoint has there.
UNFILLED = Kind(extra="unfilled")
_ABSENT = object()


def template(reference: Any, operation: Operation) -> Checkpoint | None:
    """The template that `like=` names: a path, a checkpoint or a live tree."""
    if reference is None or isinstance(reference, Checkpoint):
        return reference
    if live.is_place(reference):
        with collecting() as notes:
            wanted = open_input(operation, reference)
        for text in notes.texts:
            note(text)  # it is not written, so it loses nothing
        return wanted
    bridges = live.Bridges(operation.registry)
    with explaining("use", "the template"), collecting():
        wanted = bridges.flatten(reference)
    marks = {path: Empty(UNFILLED) for path in unfilled(wanted, bridges)}
    return wanted.replace({**wanted, **marks}) if marks else wanted


def in_nearer_names(wanted: Checkpoint, ckpt: Checkpoint, operation: Operation) -> Checkpoint:
    """The template as it opens with names=model, if its format has such names and the checkpoint has more of those."""
    opened = next((each for each in operation.opened if each.checkpoint is wanted), None)
    if opened is None or not opened.format.has_model_names:
        return wanted
    if wanted.metadata.format != opened.format.name:  # an archive of several checkpoints, which no one format reads
        return wanted
    ours = _spellings(ckpt)
    if (shared := len(ours & _spellings(wanted))) == len(ours):
        return wanted
    with collecting():  # it has made its notes already
        renamed = read(opened.location, operation.bind(opened.format.entry, {"names": "model"}), operation).checkpoint
    if len(ours & _spellings(renamed)) > shared:
        opened.checkpoint = renamed
    return opened.checkpoint


def _spellings(ckpt: Checkpoint) -> set[str]:
    """Its tensors' names, whatever joins their parts."""
    return {".".join(untyped(path)).replace("/", ".") for path in ckpt.tensors}


def unfilled(wanted: Checkpoint, bridges: live.Bridges) -> dict[Path, live.Bridge]:
    """The template's containers that a framework fills only in use."""
    if not any(type(leaf) is Empty for leaf in wanted.values()):
        return {}
    return {path: bridge for bridge in bridges for path in bridge.unfilled(wanted)}


def check(ckpt: Checkpoint, wanted: Checkpoint, registry: Registry) -> dict[Path, Any]:
    """What the checkpoint has for each leaf of the template. Raises `Error` with all that does not fit."""
    if len(ckpt) == len(wanted) and all(_is_alike(ckpt.get(path), leaf) for path, leaf in wanted.items()):
        return dict(ckpt.items())  # as with bare weights, which may be very many
    fit = _Fit(registry)
    with naming_tensors(ckpt):
        fit.walk(ckpt.to_nodes(), wanted.to_nodes(), (), ())
    if fit.misfits:
        raise fit.misfits.error(ckpt, wanted, registry)
    return fit.found


def conform(ckpt: Checkpoint, wanted: Checkpoint, registry: Registry) -> Checkpoint:
    """A checkpoint that fits, with what was forgiven as the template has it. The model's own loader forgives less."""
    if not ckpt.kinds and not wanted.kinds and ckpt.keys() == wanted.keys() == ckpt.tensors.keys():
        return ckpt
    fit, template = _Fit(registry), wanted.to_nodes()
    fit.walk(ckpt.to_nodes(), template, (), ())
    shaped = Checkpoint.from_tree(_shaped(template, (), fit), metadata=ckpt.metadata)
    if shaped.keys() != ckpt.keys():
        note("The result has the template's containers and keys, which differ from the source's.")
    return shaped


def _shaped(theirs: Any, path: Path, fit: _Fit) -> Any:
    if path in fit.found:
        return fit.found[path]
    if type(theirs) is not Node:
        return None  # the template has None or a function here
    ours = fit.containers.get(path, Node())
    is_positional = theirs.kind.is_sequence or theirs.kind.base == "namedtuple"
    keys = [key for key, child in theirs.items() if is_positional or type(child) is not Opaque]
    if ours.keys() == set(keys) and ours.kind.is_sequence == theirs.kind.is_sequence and path in fit.containers:
        kind, keys = ours.kind, list(ours)
    else:
        kind = theirs.kind if is_positional else Kind()
    return Node(kind, {key: _shaped(theirs[key], (*path, key), fit) for key in keys})


class _Fit:
    def __init__(self, registry: Registry) -> None:
        self._boxes = {field for framework in registry.frameworks.values() for field in framework.boxes}
        self.containers: dict[Path, Node] = {}  # the checkpoint's, by their paths in the template
        self.found: dict[Path, Any] = {}
        self.misfits = Misfits()

    def walk(self, ours: Any, theirs: Any, here: Path, there: Path) -> None:
        """Match `ours`, which is `here` in the checkpoint, with `theirs`, which is `there` in the template."""
        if type(theirs) is not Node:
            self._leaf(ours, theirs, here, there)
        elif theirs.kind == UNFILLED and type(ours) is Node:
            self.found[there] = ours
        elif type(ours) is Node:
            self.containers[there] = ours
            self._children(ours, theirs, here, there)
        elif theirs.kind.base == "object" and len(theirs) == 1 and self._boxes >= theirs.keys() and ours is not _ABSENT:
            ((field, content),) = theirs.items()
            self.walk(ours, content, here, (*there, field))  # a box, which is as often saved unboxed
        else:
            self.misfits.unexpected += _data(ours, here)
            self.misfits.missing += _data(theirs, there)

    def _children(self, ours: Node, theirs: Node, here: Path, there: Path) -> None:
        spare = {untyped((key,)): key for key in ours if key not in theirs}
        positions = [untyped((index,)) for index in range(len(theirs))]
        if theirs.kind.fields and set(spare) == set(positions):  # a pickle keeps no field names
            spare = {(field,): spare[position] for position, field in zip(positions, theirs.kind.fields, strict=True)}
        elif theirs.kind.is_sequence and ours.kind.fields:
            spare = {untyped((index,)): field for index, field in enumerate(ours.kind.fields)}
        used = set()
        for key, child in theirs.items():
            own = key if key in ours else spare.get(untyped((key,)), key)
            used.add(own)
            self.walk(ours.get(own, _ABSENT), child, (*here, own), (*there, key))
        for key in (key for key in ours if key not in used):
            self.misfits.unexpected += _data(ours[key], (*here, key))

    def _leaf(self, ours: Any, theirs: Any, here: Path, there: Path) -> None:
        if type(ours) is Tensor and type(theirs) is Tensor:
            self.found[there] = ours
            if ours.shape != theirs.shape:
                self.misfits.wrong_shape.append((there, ours, theirs))
            if ours.dtype != theirs.dtype:
                self.misfits.wrong_dtype.append((there, ours, theirs))
        elif ours is None and _is_value(theirs):
            self.found[there] = None
        elif theirs is None and _is_value(ours):
            self.found[there] = ours
        elif not all(type(each) is Tensor or _is_value(each) for each in (ours, theirs)):
            self.misfits.unexpected += _data(ours, here)
            self.misfits.missing += _data(theirs, there)
        elif any(type(each) is Tensor and each.shape for each in (ours, theirs)):
            self.misfits.wrong_shape.append((there, ours, theirs))
        elif (same := _scalar(ours, theirs)) is _ABSENT:
            self.misfits.wrong_dtype.append((there, ours, theirs))
        else:
            self.found[there] = same


def _is_alike(ours: Any, theirs: Any) -> bool:
    return type(ours) is type(theirs) is Tensor and ours.dtype == theirs.dtype and ours.shape == theirs.shape


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, int | float | complex | str | bytes)


def _data(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """The tensors and values at or beneath a path. None, empty containers and functions hold nothing."""
    if type(value) is Node:
        for key, child in value.items():
            yield from _data(child, (*path, key))
    elif value is not None and value is not _ABSENT and type(value) is not Opaque:
        yield path, value


def _scalar(ours: Any, theirs: Any) -> Any:
    """A value or a 0-d tensor as what the template has in its place, unless that changes it."""
    if type(ours) is not Tensor and type(theirs) is not Tensor:
        numbers = isinstance(ours, int | float | complex) and isinstance(theirs, int | float | complex)
        return ours if numbers or type(ours) is type(theirs) else _ABSENT  # a weight decay of 0 may become 0.1
    import numpy as np

    value = ours.numpy().item() if type(ours) is Tensor else ours
    try:
        with np.errstate(all="ignore"):
            made = np.array(value, dtypes.to_numpy(theirs.dtype)) if type(theirs) is Tensor else type(theirs)(value)
    except (ArithmeticError, TypeError, ValueError):
        return _ABSENT
    back = made.item() if type(theirs) is Tensor else made
    if back != value and (back == back or value == value):  # NaN stays NaN
        return _ABSENT
    return Tensor.from_array(made) if type(theirs) is Tensor else made

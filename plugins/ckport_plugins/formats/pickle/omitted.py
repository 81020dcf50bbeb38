"""The arrays of a pickle that its tree lacks: in a function's closure, say, or in a module's plain attributes."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ckport import note
from ckport.text import some

from .records import Global, Record

_ARRAY_FUNCTIONS = {
    "numpy.core.multiarray._reconstruct",
    "numpy.core.numeric._frombuffer",
    "numpy.ma.core._mareconstruct",
    "torch._utils._rebuild_qtensor",
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
}
#: Attributes that hold others, and that no user would put in a path.
_TABLES = ("_parameters", "_buffers", "_modules")
_LONGEST_PATH = 120


def note_omitted(root: Any, unused: Iterable[Record]) -> None:
    """Report the arrays among the records that the tree made no use of."""
    omitted = set(filter(is_array, unused))
    if not omitted:
        return
    paths = paths_to(root, omitted)
    where = f": {some(paths, 5)}" if paths else ""  # what cloudpickle gives a function or a class has no path
    count = "1 tensor was" if len(omitted) == 1 else f"{len(omitted):,} tensors were"
    note(f"{count} left out, as part of code or outside a module's state_dict(){where}.", loss=True)


def is_array(record: Record) -> bool:
    name, args = record.name, record.args
    if name in _ARRAY_FUNCTIONS or (name == "numpy.ndarray" and record.state is not None):
        return True
    # JAX's arrays and torch's subclasses pass such a function, and its arguments, to one of their own.
    return len(args) > 2 and type(args[0]) is Global and args[0].name in _ARRAY_FUNCTIONS


def paths_to(root: Any, wanted: set[Record]) -> list[str]:
    """The shortest way from the root to each record that has one."""
    found, seen, pending = [], {id(root)}, deque([("", root)])
    while pending:
        path, value = pending.popleft()
        if type(value) is Record and value in wanted:
            found.append(path)
            continue
        for key, child in _children(value):
            if id(child) not in seen:
                seen.add(id(child))
                is_shown = isinstance(key, str | int) and key not in _TABLES and len(path) < _LONGEST_PATH
                pending.append((f"{path}.{key}".removeprefix(".") if is_shown else path, child))
    return found


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if type(value) is dict:
        yield from value.items()
    elif type(value) in (list, tuple):
        yield from enumerate(value)
    elif type(value) is Record:
        yield from ((None, part) for part in (*value.args, value.kwargs, value.state, value.items, value.entries))

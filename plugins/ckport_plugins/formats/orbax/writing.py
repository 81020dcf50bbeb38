"""Writing a tree's structure around its arrays, alone or as a manager's step."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

from ckport import Checkpoint, Location, Node, Path, Tensor

from ..msgpack import write_msgpack
from .arrays import Encoding, write_arrays
from .holding import EMPTY_CLASS
from .items import COMMITTED, CUSTOM, DEFAULT, JSON_FILE, RECORD, STEP_METADATA, item_kinds
from .tree import AGGREGATE, DICT_KEY, METADATA, PLACEHOLDER, SEQUENCE_KEY, STRINGS, array_name, pointer_keys

_HANDLERS = {
    "tree": "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler",
    "json": "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler",
}
_MARK = "The checkpoint is complete.\n"
_VALUE_TYPES = {Tensor: "np.ndarray", str: "string", type(None): "None"}


def write_checkpoint(ckpt: Checkpoint, target: Location, encoding: Encoding, *, as_step: bool) -> Location:
    """Write one tree, or a step of a CheckpointManager. Returns the file that commits it."""
    root = ckpt.to_nodes()
    items = _items(ckpt) if as_step else None
    handlers: Any = _HANDLERS["tree"] if items is None else {name: _HANDLERS[kind] for name, kind in items.items()}
    if ckpt.metadata.record is not None:
        _put(target / RECORD, ckpt.metadata.record)
    if items is None:
        _write_tree(root, target, encoding)
    for name, kind in (items or {}).items():
        if kind == "json":
            _put(target / name / JSON_FILE, json.dumps(ckpt.subtree((name,)).to_tree()))
        else:
            _write_tree(root if list(items or ()) == [DEFAULT] else root[name], target / name, encoding)
        _put(target / name / COMMITTED, _MARK)
    step_metadata = {"item_handlers": handlers, "metrics": {}, CUSTOM: _custom(ckpt.metadata.attributes)}
    _put(target / STEP_METADATA, json.dumps(step_metadata))
    _put(target / COMMITTED, _MARK)  # without it, Orbax on gs:// lists no step, and its clean-up deletes the directory
    return target / COMMITTED


def _items(ckpt: Checkpoint) -> dict[str, str]:
    """The source's items while the tree still consists of them; otherwise the unnamed one."""
    known, names = item_kinds(ckpt.metadata), list(map(str, ckpt.children()))
    if names in ([], [DEFAULT]) or not all(name in known and ckpt.children((name,)) for name in names):
        return {DEFAULT: "tree"}
    binary = {path[0] for path, leaf in ckpt.items() if isinstance(leaf, Tensor) or leaf == EMPTY_CLASS}
    return {name: "json" if known[name] == "json" and name not in binary else "tree" for name in names}


def _custom(attributes: Mapping[str, str]) -> Any:
    if list(attributes) == [CUSTOM]:
        with suppress(ValueError):
            if isinstance(custom := json.loads(attributes[CUSTOM]), dict):
                return custom
    return dict(attributes)


def _write_tree(root: Node, directory: Location, encoding: Encoding) -> None:
    """The files that make a directory a tree come last, since a remote store publishes them in this order."""
    strings: dict[str, Any] = {}
    arrays: dict[str, Any] = {}
    for keys, _, leaf in _leaves(root, (), ()):
        kind, name = _value_type(leaf), array_name(keys)
        if kind == "string":
            *above, last = pointer_keys(name)
            reduce(lambda node, key: node.setdefault(key, {}), above, strings)[last] = leaf
        elif kind in ("np.ndarray", "scalar"):
            arrays[name] = leaf
    if arrays:
        write_arrays(arrays, directory, encoding)
    if strings:
        _put(directory / STRINGS, json.dumps(strings))
    with (directory / METADATA).create() as out:
        out.write(b'{"tree_metadata": {')
        for number, (keys, described, leaf) in enumerate(_leaves(root, (), ())):
            skip = "true" if leaf is None or type(leaf) is Node else "false"
            out.write(
                f'{", " if number else ""}{json.dumps(str(keys))}: {{"key_metadata": [{", ".join(described)}], '
                f'"value_metadata": {{"value_type": "{_value_type(leaf)}", "skip_deserialize": {skip}}}}}'.encode()
            )
        out.write(b'}, "use_ocdbt": ' + (b"true" if arrays and encoding.ocdbt else b"false"))
        out.write(b', "use_zarr3": false, "store_array_data_equal_to_fill_value": true}')
    with (directory / AGGREGATE).create() as out:  # Orbax before 0.6 finds the structure only here
        write_msgpack(_placeholders(root, ()), out)


def _leaves(
    node: Node, keys: tuple[str, ...], described: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], tuple[str, ...], Any]]:
    """Each leaf with its keys, and those as JSON. Orbax needs the elements of a list in their order."""
    key_type = SEQUENCE_KEY if node.kind.is_sequence else DICT_KEY
    for key, child in node.items():
        below = (*keys, str(key)), (*described, f'{{"key": {json.dumps(str(key))}, "key_type": {key_type}}}')
        if type(child) is Node and child:
            yield from _leaves(child, *below)
        else:
            yield *below, child


def _value_type(leaf: Any) -> str:
    if type(leaf) is Node:
        return leaf.kind.extra or leaf.kind.base.title()
    return _VALUE_TYPES.get(type(leaf), "scalar")


def _placeholders(value: Any, path: Path) -> Any:
    if type(value) is not Node:
        return None if value is None else PLACEHOLDER + array_name(path)
    if not value and value.kind == EMPTY_CLASS.kind:
        return None
    return Node(value.kind, {key: _placeholders(child, (*path, key)) for key, child in value.items()})


def _put(file: Location, text: str) -> None:
    with file.create() as out:
        out.write(text.encode())

"""names=model: objects as their author sees them, without what their library wraps around each array and module.

A user's class may derive from a library's, and a pickle names no bases, so most objects are told by their attributes.
"""

from typing import Any

from ckport import Kind, Node

from .objects import attributes, members
from .omitted import is_array
from .records import Record, plain

#: A variable has one of the first attributes, and its array in the first that it has of the second.
_VARIABLES = (
    (("_var_metadata", "_trace_state", "get_value_hooks"), ("_raw_value", "raw_value", "value")),  # Flax NNX
    (("_overwrite_with_gradient",), ("_value",)),  # Keras 3
)
#: By how the name of the class starts, the attribute that has all of an object's content.
_BOXES = {
    "flax.core.meta.Partitioned": "value",
    "flax.linen.spmd.LogicallyPartitioned": "value",
    "flax.nnx.bridge.variables.NNXMeta": "value",
    "objax.variable.": "_value",
}
#: Calls whose first argument is their content. A tuple in a `tf.Module` pickles as the first.
_CALLS_OF_CONTENT = ("builtins.tuple", "chainer.variable._recover_parameter")
_CHAINER_VARIABLES = ("chainer.variable.Variable", "chainer.variable.Parameter")
#: TensorFlow's stand-in for a module's list, and its scalars, are calls with their content as the argument.
_TENSORFLOW_WRAPPERS = ("convert_to_tensor", "ListWrapper")
_NNX_BOOKKEEPING = ("_object__", "_pytree__", "_module__", "_graph_node__")
_TENSORFLOW_BOOKKEEPING = ("_name", "_name_scope", "_scope_name", "_auto_repr", "_snt_once", "_tf_decorator")


def as_model(record: Record) -> Any:
    """What stands for the record, or `NotImplemented` if its own attributes are what its author sees."""
    module, _, name = record.name.rpartition(".")
    if module.startswith("tensorflow.") and name in _TENSORFLOW_WRAPPERS and len(record.args) == 1:
        return record.args[0]
    if record.name in _CALLS_OF_CONTENT and record.args:
        return record.args[0]
    match record.args, record.state:  # whatever has nothing in it but an array, as a `tf.Tensor`
        case ((Record() as only,), None) | ((), Record() as only) if is_array(only):
            return only
    if not (fields := attributes(record)):
        return NotImplemented
    for view in (_variable, _nnx_state, _nnx_module, _tensorflow_module, _chainer_link):
        if (seen := view(record, fields)) is not NotImplemented:
            return seen
    return NotImplemented


def _variable(record: Record, fields: dict[Any, Any]) -> Any:
    holders = [holder for start, holder in _BOXES.items() if record.name.startswith(start)]
    holders += [holder for marks, names in _VARIABLES if any(mark in fields for mark in marks) for holder in names]
    if _is_nnx(record, "VariableState"):
        holders.append("value")
    if record.name in _CHAINER_VARIABLES and type(data := fields.get("_data")) is list and len(data) == 1:
        return data[0]
    return next((fields[holder] for holder in holders if holder in fields), NotImplemented)


def _is_nnx(record: Record, name: str) -> bool:
    return record.name.startswith(("flax.nnx.", "flax.experimental.nnx.")) and record.name.endswith(f".{name}")


def _nnx_state(record: Record, fields: dict[Any, Any]) -> Any:
    if _is_nnx(record, "State"):
        return fields.get("_mapping", NotImplemented)
    keys, values = fields.get("_keys"), fields.get("_values")
    if _is_nnx(record, "FlatState") and type(keys) in (tuple, list) and type(values) is list:
        return _nested(fields["_keys"], values)
    return NotImplemented


def _nested(paths: Any, values: list[Any]) -> Any:
    """The tree that has each value at its path, if there is one."""
    if len(paths) != len(values) or not all(type(path) is tuple and path for path in paths):
        return NotImplemented
    root = Node()
    for path, value in zip(paths, values, strict=True):
        if not {str, int}.issuperset(map(type, path)):
            return NotImplemented
        node = root
        for part in path[:-1]:
            if type(node := node.setdefault(part, Node())) is not Node:
                return NotImplemented
        if path[-1] in node:
            return NotImplemented
        node[path[-1]] = value
    return root


def _nnx_module(record: Record, fields: dict[Any, Any]) -> Any:
    own = {key: value for key, value in fields.items() if not str(key).startswith(_NNX_BOOKKEEPING)}
    if len(own) == len(fields):
        return NotImplemented
    if _is_nnx(record, "List"):  # its items are the attributes "0", "1" and so on
        own.pop("_length", None)
        positions = [str(position) for position in range(len(own))]
        if own.keys() == set(positions):
            return [own[position] for position in positions]
    return _object(record, own)


def _tensorflow_module(record: Record, fields: dict[Any, Any]) -> Any:
    """A `tf.Module`, as Sonnet's are too. It tracks its variables under further names, which start with `_self_`."""
    own = {key: value for key, value in fields.items() if not str(key).startswith("_self_")}
    if len(own) == len(fields):
        return NotImplemented
    return _object(record, {key: value for key, value in own.items() if key not in _TENSORFLOW_BOOKKEEPING})


def _chainer_link(record: Record, fields: dict[Any, Any]) -> Any:
    """What Chainer's own serializers save: the attributes that a link lists, or a `ChainList`'s links in order."""
    if not all(_is_set(fields.get(table)) for table in ("_params", "_persistent")):
        return NotImplemented
    children = fields.get("_children")
    tables = [fields["_params"], fields["_persistent"], *([children] if _is_set(children) else [])]
    listed = {name for table in tables for name in map(plain, members(table)) if type(name) is str}
    own = {key: value for key, value in fields.items() if key in listed}
    return _object(record, own | (dict(enumerate(children)) if type(children) is list else {}))


def _is_set(value: Any) -> bool:
    return type(value) is Record and value.name == "builtins.set"


def _object(record: Record, children: dict[Any, Any]) -> Node:
    return Node(Kind("object", record.name), children)

"""Finding the weights of an ONNX model, wherever its graphs keep them."""

import math
from collections.abc import Iterator
from typing import Any

from ckport import Data, Node, Tensor, check_limit

from ...messages import within
from ..common.protobuf import Message, signed
from .tensors import NAME, SPARSE_VALUES, TensorReader, strings

GRAPH, _TRAINING_INFO, _FUNCTIONS = 7, 20, 25  # of a ModelProto
_TRAINING_GRAPHS = {"initialization": 1, "algorithm": 2}
_FUNCTION_NAME, _FUNCTION_NODES = 1, 7
_NODES, _INITIALIZERS, _SPARSE_INITIALIZERS = 1, 5, 15  # of a GraphProto
_OUTPUTS, _OP_TYPE, _ATTRIBUTES, _DOMAIN = 2, 4, 5, 7  # of a NodeProto
# Of an AttributeProto. Each kind of value has a field for one, and a field for a list.
_ATTRIBUTE_NAME, _FLOAT, _INT, _TEXT, _TENSOR, _SUBGRAPH, _FLOATS, _INTS, _TEXTS, _TENSORS, _SUBGRAPHS = range(1, 12)
_SPARSE, _SPARSES = 22, 23

_STANDARD_DOMAINS = ("", "ai.onnx")
_CLASSICAL_DOMAIN = "ai.onnx.ml"  # its operators, such as LinearRegressor, have their coefficients as attributes
_LONGEST_SHAPE = 16  # the pads of a tensor of eight axes

Named = Iterator[tuple[str, Any]]


class Weights:
    """With `every_constant`, also the scalars, shapes and axes that belong to the model's code."""

    def __init__(self, tensors: TensorReader, *, every_constant: bool) -> None:
        self._tensors, self._every_constant = tensors, every_constant

    def of_model(self, model: Message) -> Node:
        found = list(self._of_graph(model.message(GRAPH), 0))
        for function in model.messages(_FUNCTIONS):
            found.append((function.text(_FUNCTION_NAME), _tree(self._of_nodes(function.parts(_FUNCTION_NODES), 0))))
        for training in model.messages(_TRAINING_INFO):
            graphs = ((name, _tree(self._of_graph(training.message(at), 0))) for name, at in _TRAINING_GRAPHS.items())
            found.append(("training_info", _tree(graphs)))
        return _tree(iter(found))

    def _of_graph(self, graph: Message, depth: int) -> Named:
        check_limit("depth", 3 * depth, "levels of subgraphs")  # each may add three parts to a path
        named = [(self._tensors.dense, each, each.text(NAME)) for each in graph.messages(_INITIALIZERS)]
        for each in graph.messages(_SPARSE_INITIALIZERS):
            named.append((self._tensors.sparse, each, each.message(SPARSE_VALUES).text(NAME)))
        for read, proto, name in named:
            with within(f"at {name!r:.80}"):
                yield name, read(proto)
        yield from self._of_nodes(graph.parts(_NODES), depth)

    def _of_nodes(self, nodes: list[Data], depth: int) -> Named:
        """What a node holds goes by its output, since that is unique and a node's own name is optional."""
        for node in map(Message, nodes):
            if _ATTRIBUTES not in node:
                continue
            outputs = (name for name in strings(node.parts(_OUTPUTS)) if name and isinstance(name, str))
            name, domain = next(outputs, node.text(_OP_TYPE)), node.text(_DOMAIN)
            attributes = node.messages(_ATTRIBUTES)
            if node.text(_OP_TYPE) == "Constant" and domain in _STANDARD_DOMAINS:
                value = self._constant(attributes[0])
                if value is not None and (self._every_constant or _may_be_weight(value)):
                    yield name, value
            else:
                held = ((each.text(_ATTRIBUTE_NAME), self._held(each, domain, depth)) for each in attributes)
                yield name, _tree((key, value) for key, value in held if value is not None)

    def _held(self, attribute: Message, domain: str, depth: int) -> Any:
        """The weights in an attribute of any operator but Constant, or None."""
        if _SUBGRAPH in attribute:
            return _tree(self._of_graph(attribute.message(_SUBGRAPH), depth + 1))
        if _SUBGRAPHS in attribute:
            graphs = enumerate(attribute.messages(_SUBGRAPHS))
            return _tree((str(index), _tree(self._of_graph(graph, depth + 1))) for index, graph in graphs)
        if domain in _STANDARD_DOMAINS:  # the one tensor there is the value that ConstantOfShape repeats
            return None
        has_tensors = any(field in attribute for field in (_TENSOR, _TENSORS, _SPARSE, _SPARSES))
        has_list = any(field in attribute for field in (_FLOATS, _INTS, _TEXTS))
        return self._constant(attribute) if has_tensors or (has_list and domain == _CLASSICAL_DOMAIN) else None

    def _constant(self, attribute: Message) -> Any:
        """None if it has no value of its own, as where a function passes on its caller's."""
        for one, several, read in ((_TENSOR, _TENSORS, self._tensors.dense), (_SPARSE, _SPARSES, self._tensors.sparse)):
            if one in attribute:
                return read(attribute.message(one))
            if several in attribute:
                return [read(each) for each in attribute.messages(several)]
        if _FLOAT in attribute:
            return Tensor("float32", (), attribute.parts(_FLOAT)[-1])
        if _FLOATS in attribute:
            floats = Data.join(attribute.parts(_FLOATS))
            return Tensor("float32", (floats.size // 4,), floats)
        if _INT in attribute:
            return _integers([attribute.number(_INT)]).reshape(())
        if _INTS in attribute:
            return _integers(attribute.numbers(_INTS))
        if _TEXT in attribute:
            return strings(attribute.parts(_TEXT))[-1]
        return strings(attribute.parts(_TEXTS)) or None


def _integers(varints: list[int]) -> Tensor:
    content = b"".join(signed(each).to_bytes(8, "little", signed=True) for each in varints)
    return Tensor("int64", (len(varints),), Data.of(content))


def _may_be_weight(constant: Any) -> bool:
    """Exporters make a Constant of every literal, shape and list of axes in the model's code."""
    if not isinstance(constant, Tensor):
        return not isinstance(constant, str | bytes)
    is_like_shape = constant.dtype in ("int64", "int32") and len(constant.shape) == 1
    return bool(constant.shape) and math.prod(constant.shape) > (_LONGEST_SHAPE if is_like_shape else 0)


def _tree(named: Named) -> Node:
    """Without the branches that hold nothing. A name that comes again, as ONNX Runtime allows, gets #2."""
    tree, counts = Node(), dict[str, int]()
    for name, value in named:
        if isinstance(value, Node) and not value:
            continue
        key = name
        while key in tree:
            counts[name] = counts.get(name, 1) + 1
            key = f"{name}#{counts[name]}"
        tree[key] = value
    return tree

"""The constants of a TensorFlow graph. Freezing a model turns each of its variables into one.

A `GraphDef` has nodes, and a library of functions that have nodes of their own. A SavedModel has one or more graphs.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckport import Damaged, Data, Location, check_limit

from ..common.protobuf import Message
from .tensors import read_constant

#: The first node's length, its name, and its operation.
_START = re.compile(rb"\n[\x80-\xff]{0,9}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][\w.][\w./>-]*\x12[\x01-\x7f]_?[A-Z]\w")
_CONSTANTS, _VARIABLES = ("Const", "HostConst"), ("Variable", "VariableV2", "VarHandleOp")


@dataclass
class Graph:
    constants: dict[str, Any] = field(default_factory=dict)
    variables: list[str] = field(default_factory=list)  # only their names; the values are in a checkpoint


def is_graph(file: Location) -> bool:
    return _START.match(file.head) is not None


def read_graph(file: Location) -> Graph:
    """Of a `GraphDef`, or of a SavedModel's `saved_model.pb`."""
    graph = Graph()
    top = Message(file.data())
    definitions = [top] if is_graph(file) else [meta_graph.message(2) for meta_graph in top.messages(2)]
    if not definitions:
        raise Damaged(f"{file.name} holds no graph")
    for number, definition in enumerate(definitions):
        scope = f"graph_{number}/" if number else ""  # they differ in purpose, such as serving and training
        for name, node in _nodes(definition):
            _add(graph, scope + name, node)
    return graph


def _nodes(definition: Message) -> Iterator[tuple[str, Message]]:
    scopes: list[tuple[str, list[Data]]] = [("", definition.parts(1))]
    for function in definition.message(2).messages(1):
        signature = function.message(1)
        scopes.append((f"{signature.text(1)}/", function.parts(3)))
    for scope, nodes in scopes:
        for node in map(Message, nodes):
            yield scope + node.text(1), node


def _add(graph: Graph, name: str, node: Message) -> None:
    operation = node.text(2)
    if operation in _VARIABLES:
        graph.variables.append(name)
    elif operation in _CONSTANTS:
        attributes = {each.text(1): each for each in node.messages(5)}
        if "value" not in attributes:
            raise Damaged(f"the constant '{name}' has no value")
        if name in graph.constants:
            raise Damaged(f"it has two constants named '{name}'")
        graph.constants[name] = read_constant(attributes["value"].message(2).message(8), name)
        check_limit("leaves", len(graph.constants), "constants")

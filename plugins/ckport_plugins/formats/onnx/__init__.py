"""ONNX: one protobuf message, a ModelProto, whose graph has the weights as named initializers.

The `onnx` package is not used, since protobuf parses a whole file into memory.
"""

from itertools import islice

from ckport import Checkpoint, Damaged, Format, Location, Metadata

from ..common.protobuf import Message, fields
from .graphs import GRAPH, Weights
from .tensors import TensorReader, string_map

_IR_VERSION, _PRODUCER_NAME, _MODEL_VERSION, _METADATA_PROPS = 1, 2, 5, 14
_BEFORE_THE_GRAPH = {_IR_VERSION, _PRODUCER_NAME, 3, 4, _MODEL_VERSION, 6, 8, _METADATA_PROPS}
_START = bytes([_IR_VERSION << 3])
_DATA_SUFFIXES = (".data", "_data")  # torch's exporter, and Optimum's


class Onnx(Format):
    """The weights of an ONNX model: its initializers, and the Constant nodes that are more than a scalar or a shape.

    constants=true opens every Constant node.

    Example: ckport convert model.onnx model.safetensors
    """

    def sniff(self, source: Location) -> bool:
        """There is no magic. A model starts with its IR version, and a few strings lead to its graph."""
        if not source.head.startswith(_START):
            return False
        if source.name.lower().endswith(".onnx"):
            return True
        try:
            for number, value in islice(fields(source.data()), 64):
                if isinstance(value, int) != (number in (_IR_VERSION, _MODEL_VERSION)):
                    return False
                if number not in _BEFORE_THE_GRAPH:
                    return number == GRAPH
        except Damaged:
            pass
        return False

    def locate(self, source: Location) -> Location | None:
        for suffix in _DATA_SUFFIXES:
            if source.name.endswith(f".onnx{suffix}") and source.exists():
                model = source.parent / source.name.removesuffix(suffix)
                return model if model.exists() else None
        return None

    def read(self, source: Location, *, constants: bool = False) -> Checkpoint:
        model = Message(source.data())
        if GRAPH not in model:
            raise Damaged("it has no graph")
        tree = Weights(TensorReader(source.parent), every_constant=constants).of_model(model)
        details = {"producer": producer} if (producer := model.text(_PRODUCER_NAME)) else {}
        metadata = Metadata(attributes=string_map(model.messages(_METADATA_PROPS)), details=details)
        return Checkpoint.from_tree(tree, metadata=metadata)

"""Writes nodes.onnx, which has what the corpus's models lack: typed fields, packed types, constants and subgraphs."""

from pathlib import Path

import onnx
from onnx import TensorProto, helper

if __name__ == "__main__":
    kinds = ["FLOAT", "INT64", "FLOAT16", "INT4", "UINT2", "FLOAT6E2M3", "DOUBLE", "BOOL"]
    typed = [helper.make_tensor(kind, getattr(TensorProto, kind), [3], [1, 0, 1]) for kind in kinds]
    text = helper.make_tensor("text", TensorProto.STRING, [2, 1], [b"a", b"b"])
    sparse = helper.make_sparse_tensor(
        helper.make_tensor("sparse", TensorProto.FLOAT, [3], [1, 2, 3]), typed[1], [2, 2]
    )
    branch = helper.make_graph([helper.make_node("Constant", [], ["c"], value=typed[0])], "", [], [], typed[2:4])
    nodes = [
        helper.make_node("If", [], ["if"], then_branch=branch),
        helper.make_node("Constant", [], ["floats"], value_floats=[1.0, 2.0]),
        helper.make_node("Constant", [], ["one"], value_float=1.0),
        helper.make_node("LinearClassifier", [], ["y"], domain="ai.onnx.ml", ints=[1, -1], labels=["a"]),
    ]
    graph = helper.make_graph(nodes, "", [], [], [*typed, text], sparse_initializer=[sparse])
    onnx.save(helper.make_model(graph), Path(__file__).with_name("nodes.onnx"))

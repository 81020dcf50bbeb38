"""ONNX's weights, in models that the `onnx` package wrote."""

import numpy as np
import onnx
import pytest
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import ckport
from ckport import Checkpoint, Damaged, Error, Note, Opaque
from ckport.testing import FormatContract, tensors
from support import bits, floats

NUMBERS = {name: kind for name, kind in TensorProto.DataType.items() if name not in ("UNDEFINED", "STRING")}


def graph(initializers=(), nodes=(), **more):
    return helper.make_graph(list(nodes), "graph", [], [], list(initializers), **more)


def save(path, *args, functions=(), **more):
    path.write_bytes(helper.make_model(graph(*args, **more), functions=functions).SerializeToString())
    return path


def arrays(path, **options):
    with ckport.open(path, **options) as ckpt:
        return {"/".join(map(str, path)): bits(tensor.numpy()) for path, tensor in ckpt.tensors.items()}


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def external(name, array, **place):
    proto = numpy_helper.from_array(array, name)
    onnx.external_data_helper.set_external_data(proto, **place)
    proto.ClearField("raw_data")
    return proto


class TestContract(FormatContract):
    format = "onnx"

    def checkpoints(self):
        named = st.dictionaries(st.sampled_from(["w", "a.b"]), tensors(["float32", "int64", "int4"]), min_size=1)
        return named.map(Checkpoint.from_tree)

    def write(self, ckpt, target):
        initializers = [numpy_helper.from_array(tensor.numpy(), name) for (name,), tensor in ckpt.tensors.items()]
        onnx.save(helper.make_model(graph(initializers)), target)


@pytest.mark.parametrize("storage", ["raw", "typed", "external"])
@pytest.mark.parametrize("kind", NUMBERS.values(), ids=NUMBERS)
def test_every_type_opens_as_onnx_gives_it(tmp_path, kind, storage):
    values = np.random.default_rng(0).integers(-100, 100, (3, 5)) / 8
    with np.errstate(invalid="ignore"):
        array = (abs(values) if "E8M0" in TensorProto.DataType.Name(kind) else values).astype(
            helper.tensor_dtype_to_np_dtype(kind)
        )
    protos = [
        helper.make_tensor(name, kind, each.shape, each) if storage == "typed" else numpy_helper.from_array(each, name)
        for name, each in {"w": array, "scalar": array[0, 0, ...], "none": array[:0]}.items()
    ]
    options = {"save_as_external_data": True, "size_threshold": 0, "location": "w.bin"} if storage == "external" else {}
    onnx.save(helper.make_model(graph(protos)), tmp_path / "model.onnx", **options)
    loaded = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert arrays(tmp_path / "model.onnx") == {each.name: bits(numpy_helper.to_array(each)) for each in loaded}


def test_a_type_that_is_unknown_stops_no_other(tmp_path):
    strange = TensorProto(name="strange", data_type=99, dims=[2], raw_data=b"ab")
    file = save(tmp_path / "model.onnx", [strange, numpy_helper.from_array(floats(2), "w")])
    with pytest.warns(Note, match="'strange' is a tensor of the ONNX type 99"), ckport.open(file) as ckpt:
        assert isinstance(ckpt["strange",], Opaque)
        assert bits(ckpt["w",].numpy()) == bits(floats(2))
    assert ckport.convert(file, tmp_path / "out.safetensors").losses


def test_constants_that_may_be_weights_open_and_the_rest_on_request(tmp_path):
    weights = {"kernel": floats(2, 3), "bias": floats(1), "table": np.arange(100)}
    code = {"shape": np.array([-1, 4]), "epsilon": np.array(1e-5, "f4")}
    nodes = [constant(name, array) for name, array in (weights | code).items()]
    nodes.append(helper.make_node("Constant", [], ["listed"], value_floats=[1.5, 2.0]))
    nodes.append(helper.make_node("Constant", [], ["axis"], value_int=-1))
    nodes.append(helper.make_node("ConstantOfShape", ["shape"], ["ones"], value=numpy_helper.from_array(floats(1))))
    weights["listed"], code["axis"] = np.float32([1.5, 2]), np.array(-1)
    file = save(tmp_path / "model.onnx", nodes=nodes)
    assert arrays(file) == {name: bits(array) for name, array in weights.items()}
    assert arrays(file, format="onnx constants=true") == {name: bits(array) for name, array in (weights | code).items()}


def test_subgraphs_functions_and_classical_operators_keep_their_weights(tmp_path):
    branches = {
        "then_branch": graph([numpy_helper.from_array(floats(2), "w")]),
        "else_branch": graph(nodes=[constant("w", floats(3))]),
    }
    nodes = [
        helper.make_node("If", ["c"], ["chosen"], **branches),
        helper.make_node("LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", coefficients=[0.5, 2.0], targets=1),
        helper.make_node("Conv", ["x"], ["z"], pads=[1, 1]),
    ]
    function = helper.make_function("mine", "Block", [], ["k"], [constant("k", floats(4))], [])
    assert arrays(save(tmp_path / "model.onnx", nodes=nodes, functions=[function])) == {
        "chosen/then_branch/w": bits(floats(2)),
        "chosen/else_branch/w": bits(floats(3)),
        "y/coefficients": bits(np.float32([0.5, 2])),
        "Block/k": bits(floats(4)),
    }


def test_sparse_tensors_strings_and_metadata(tmp_path):
    indices, values = numpy_helper.from_array(np.array([1, 5])), numpy_helper.from_array(floats(2), "sparse")
    labels = helper.make_tensor("labels", TensorProto.STRING, [2, 1], [b"a", "名".encode()])
    model = helper.make_model(graph([labels], sparse_initializer=[helper.make_sparse_tensor(values, indices, [2, 3])]))
    helper.set_model_props(model, {"licence": "MIT"})
    onnx.save(model, tmp_path / "model.onnx")
    with ckport.open(tmp_path / "model.onnx") as ckpt:
        assert ckpt.metadata.attributes == {"licence": "MIT"}
        assert ckpt.to_tree(lambda tensor: tensor.numpy().tolist()) == {
            "labels": [["a"], ["名"]],
            "sparse": {"indices": [1, 5], "values": floats(2).tolist(), "size": [2, 3]},
        }


@pytest.mark.parametrize("name", ["model.onnx.data", "model.onnx_data"])
def test_naming_the_data_opens_the_model(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(8) + floats(4).tobytes())
    save(tmp_path / "model.onnx", [external("w", floats(4), location=f"./{name}", offset=8)])
    assert arrays(tmp_path / name) == {"w": bits(floats(4))}


@pytest.mark.parametrize("name", ["../w.bin", "inner/../../w.bin", "{}/w.bin"])
def test_external_data_outside_the_directory_is_refused(tmp_path, name):
    (tmp_path / "w.bin").write_bytes(floats(4).tobytes())
    (tmp_path / "model").mkdir()
    file = save(tmp_path / "model/model.onnx", [external("w", floats(4), location=name.format(tmp_path.as_posix()))])
    with pytest.raises(Error, match="leads outside"):
        ckport.open(file)


def test_missing_or_short_external_data_is_named(tmp_path):
    file = save(tmp_path / "model.onnx", [external("w", floats(4), location="w.bin")])
    with pytest.raises(Damaged, match=r"w\.bin"):
        ckport.open(file)
    (tmp_path / "w.bin").write_bytes(bytes(15))
    with pytest.raises(Damaged, match=r"at 'w', in w\.bin, it is cut short"):
        ckport.open(file)


def test_a_model_is_recognised_without_its_suffix(tmp_path):
    assert arrays(save(tmp_path / "model.bin", [numpy_helper.from_array(floats(2), "w")])) == {"w": bits(floats(2))}

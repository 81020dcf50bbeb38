"""The constants of graphs that TensorFlow builds. `tf.make_ndarray` judges."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import ckport
from ckport import dtypes
from support import CORPUS, bits, floats


def graph_of(path, **protos):
    graph = tf.compat.v1.GraphDef()
    for name, proto in protos.items():
        graph.node.add(name=name, op="Const").attr["value"].tensor.CopyFrom(proto)
    path.write_bytes(graph.SerializeToString())
    return path


@pytest.mark.parametrize("name", ["frozen.pb", "saved_model.pb", "classify"])
def test_a_frozen_model_has_its_weights(tmp_path, name):
    kernel = tf.Variable(floats(300, 20))
    function = tf.function(lambda x: tf.matmul(x, kernel, name="dense")).get_concrete_function(tf.TensorSpec((1, 300)))
    graph = convert_variables_to_constants_v2(function).graph.as_graph_def()
    (tmp_path / name).write_bytes(graph.SerializeToString())
    (node,) = (node.name for node in graph.node if node.op == "Const")
    assert {key: bits(array) for key, array in ckport.load(tmp_path / name).items()} == {node: bits(floats(300, 20))}


@pytest.mark.parametrize("dtype", [*sorted(dtypes.STANDARD), "bfloat16"])
def test_the_last_listed_value_repeats(tmp_path, dtype):
    values = np.array([1, -3, 100]).astype(dtypes.to_numpy(dtype))
    protos = {"content": tf.make_tensor_proto(values), "scalar": tf.make_tensor_proto(values[1])}
    protos["short"] = tf.make_tensor_proto(values[:2], shape=(300, 300))
    protos["none"] = type(protos["short"])(dtype=protos["short"].dtype, tensor_shape=protos["short"].tensor_shape)
    found = ckport.load(graph_of(tmp_path / "graph.pb", **protos))
    assert {name: bits(found[name]) for name in protos} == {
        name: bits(tf.make_ndarray(proto)) for name, proto in protos.items()
    }


def test_strings_and_unknown_types_do_not_stop_the_rest(tmp_path):
    odd = tf.make_tensor_proto(1.0)
    odd.dtype = tf.variant.as_datatype_enum
    words = tf.make_tensor_proto([b"a", b"b"], shape=(3,))
    with ckport.open(graph_of(tmp_path / "graph.pb", odd=odd, words=words)) as ckpt:
        assert ckpt.to_tree() == {"odd": ckport.Opaque("a TensorFlow variant"), "words": [b"a", b"b", b"b"]}


def test_a_giant_or_overfull_constant_is_refused(tmp_path):
    with pytest.raises(ckport.Error, match="CKPORT_MAX_BROADCAST"):
        ckport.open(graph_of(tmp_path / "giant.pb", w=tf.make_tensor_proto(1.0, shape=(1 << 40,))))
    overfull = tf.make_tensor_proto(1)
    overfull.int_val.append(2)
    with pytest.raises(ckport.Damaged, match="do not fit"):
        ckport.load(graph_of(tmp_path / "overfull.pb", w=overfull))


def test_a_graph_that_is_not_frozen_is_a_piece(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.compat.v1.get_variable("w", (3, 2))
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(ckport.Error, match="not frozen: the values of w"):
        ckport.convert(tmp_path / "graph.pb", tmp_path / "out.npz")


@pytest.mark.parametrize("has_directory", [True, False])
def test_a_saved_model_without_variables_has_its_constants(tmp_path, has_directory):
    module = tf.Module()
    module.scale = tf.function(lambda x: x * tf.constant(floats(5), name="factor"), [tf.TensorSpec((5,))])
    tf.saved_model.save(module, tmp_path)
    if not has_directory:
        shutil.rmtree(tmp_path / "variables")
    found = [bits(array) for name, array in ckport.load(tmp_path).items() if name.endswith("/factor")]
    assert found == [bits(floats(5))]


def test_a_saved_model_with_variables_adds_constants_when_asked(case):
    model = case("tensorflow/tf2-saved-model") / "model"
    assert set(ckport.open(model)) < set(ckport.open(model, format="tensorflow constants=true"))
    shutil.rmtree(model / "variables")
    with pytest.raises(ckport.Error, match=r"variables\.index is missing"):
        ckport.open(model)


def test_model_names_have_no_suffix():
    run = CORPUS / "tensorflow/tf2-manager"
    keys = [key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE") for key, _ in tf.train.list_variables(str(run))]
    assert sorted(ckport.load(run, format="names=model")) == sorted(keys)

"""Pickles of other libraries' variables and modules, and of arrays in a project's own form."""

import ast
import io
import pickle
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

import ckport
from support import bits, floats

pytestmark = pytest.mark.usefixtures("here")
FIXTURES = Path(__file__).parent / "pickles"


def tensors(path, format=None, transforms=()):
    with ckport.open(path, format=format, transforms=transforms) as ckpt:
        return {ckport.path_text(path): tensor.numpy().tolist() for path, tensor in ckpt.tensors.items()}


def pickled(tree, protocol=4):
    Path("in.pkl").write_bytes(cloudpickle.dumps(tree, protocol))
    return "in.pkl"


@pytest.mark.parametrize("name", ["nnx-0.8", "nnx-0.10", "nnx-0.11", "nnx-0.12", "chainer", "sonnet"])
def test_the_names_are_those_that_the_library_gave(name):
    file = FIXTURES / f"{name}.pkl"
    assert tensors(file, "names=model", ["subtree state"]) == ast.literal_eval(ckport.load(file)["seen"])


def test_an_nnx_model_and_its_states_have_the_same_names_in_a_pickle_and_in_a_torch_file():
    from flax import nnx

    class Counter(nnx.Variable):
        pass

    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    state = nnx.state(model)
    torch.save(state, "state.pt")
    wanted = {"/".join(map(str, path)): variable[...].tolist() for path, variable in nnx.to_flat_state(state)}
    assert tensors("state.pt", "names=model") == wanted
    assert all(name.startswith("_mapping/") for name in tensors("state.pt"))

    model.steps, wanted["steps"] = Counter(np.array([3])), [3]
    for saved in (model, nnx.state(model), nnx.to_flat_state(nnx.state(model))):
        assert tensors(pickled(saved), "names=model") == wanted


def test_boxes_come_off_linens_parameters_and_an_equinox_module_has_its_fields():
    import equinox
    import flax.linen
    import jax

    layer = equinox.nn.Linear(2, 1, key=jax.random.key(0))
    tree = {"kernel": flax.linen.Partitioned(floats(2), ("data",)), "layer": layer}
    wanted = {"kernel": floats(2), "layer/weight": layer.weight, "layer/bias": layer.bias}
    assert tensors(pickled(tree), "names=model") == {name: array.tolist() for name, array in wanted.items()}


def test_tensorflows_variables_are_tensors_and_its_modules_lose_their_bookkeeping():
    import keras
    import tensorflow as tf

    module = tf.Module()
    module.layers, module.by_name = [tf.Variable([1.0, 2.0])], {"step": tf.Variable(3)}
    module.pair, module.mask = (tf.Variable([4], dtype=tf.bfloat16),), tf.constant([True])
    assert tensors(pickled({"kernel": module.layers[0], "step": module.by_name["step"]})) == {
        "kernel": [1, 2],
        "step": 3,
    }
    assert not ckport.convert("in.pkl", "out.npz").losses

    found = tensors(pickled({"module": module, "keras": keras.Variable([5.0])}), "names=model")
    assert found == {
        "module/layers/0": [1, 2],
        "module/by_name/step": 3,
        "module/pair/0": [4],
        "module/mask": [True],
        "keras": [5],
    }
    assert not ckport.convert("in.pkl", "again.safetensors", src_format="names=model").losses


def rebuild(*parts):
    raise AssertionError("it is never run")


class Packed:
    def __init__(self, *args, state=None):
        self.reduced = rebuild, args, state

    def __reduce__(self):
        return self.reduced


WEIGHT = floats(40, 3)
BYTES = WEIGHT.tobytes()


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "packed",
    [
        Packed(BYTES, "float32", (40, 3)),
        Packed([40, 3], np.dtype(">f4"), WEIGHT.byteswap().tobytes()),
        Packed(bytearray(BYTES), torch.Size([40, 3]), torch.float32),
        Packed(np.float32, BYTES, state={"shape": (40, 3)}),
        Packed(state=(BYTES, "<f4", (40, 3))),
    ],
)
def test_an_array_that_a_function_rebuilds_opens_when_asked(packed, protocol):
    Path("in.pkl").write_bytes(pickle.dumps({"w": packed}, protocol))
    assert bits(ckport.load("in.pkl", format="nested=true")["w"]) == bits(WEIGHT)
    with pytest.warns(ckport.Note, match=r"rebuild rebuilds .* stay bytes: w\. .*nested=true"):
        assert not tensors("in.pkl")


@pytest.mark.parametrize(
    "packed",
    [
        Packed(BYTES, "float32", (40, 4)),
        Packed(BYTES + b"\0", "float32", (40, 3)),
        Packed(BYTES, "float", (20, 3)),
        Packed(BYTES, "float32", (40, 3), "F"),
        Packed(BYTES, "float32", (40, 3), state={"scale": 0.5}),
        Packed(BYTES, (40, 3), (3, 1)),
    ],
)
def test_what_would_take_a_guess_stays_bytes(packed):
    Path("in.pkl").write_bytes(pickle.dumps({"w": packed}))
    with ckport.open("in.pkl", format="nested=true") as ckpt:
        assert not ckpt.tensors and any(type(leaf) is bytes for leaf in ckpt.values())


def test_inspect_and_each_refusal_name_the_option(cli, monkeypatch):
    torch.save({"w": Packed(BYTES, "float32", (40, 3))}, "in.pt")
    assert "--from nested=true" in cli("inspect", "in.pt").err
    refused = cli("convert", "in.pt", "out.npz")
    assert refused.status == 2 and "--from nested=true" in refused.err

    Path("in.pkl").write_bytes(pickle.dumps({"w": Packed(BYTES, "float32", (40, 3))}))
    monkeypatch.setenv("CKPORT_MAX_HEADER", "400")
    refused = cli("inspect", "in.pkl")
    assert refused.status == 2 and "--from nested=true" in refused.err
    assert cli("convert", "in.pkl", "out.pt", "--from", "nested=true").status == 0


def test_a_function_that_cloudpickle_stores_by_value_does_not_hide_its_arguments():
    def restore(*parts):
        pass

    packed = Packed()
    packed.reduced = restore, (BYTES, "float32", (40, 3))
    assert tensors(pickled({"w": packed}), "nested=true") == {"w": WEIGHT.tolist()}
    with ckport.open("in.pkl") as ckpt:
        assert ckpt["w", 0] == BYTES and ckpt.kinds["w",].name == "__main__.restore"


def test_a_keras_model_and_a_file_in_memory_open_under_their_own_paths():
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    np.save(file := io.BytesIO(), floats(3))
    assert tensors(pickled({"model": model, "file": file}), "nested=true") == {
        "model/layers/dense/vars/0": model.get_weights()[0].tolist(),
        "file": floats(3).tolist(),
    }


def test_strings_of_any_length_are_a_list():
    assert ckport.load(pickled(np.array(["a", "bcd"], np.dtypes.StringDType()))) == ["a", "bcd"]

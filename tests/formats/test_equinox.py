"""Equinox itself writes what is read here, and reads what is written."""

import gzip
import json
import pickle
from collections import OrderedDict
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import ckport
from ckport.testing import FormatContract
from pages import follow
from support import bits, floats

pytestmark = pytest.mark.usefixtures("here")
HYPERPARAMETERS = {"width": 5, "name": "é" * 300, "rates": [0.1, None]}


class TestEquinox(FormatContract):
    format, counts_tensors = "equinox", False


class Model(eqx.Module):
    """Its fields are not in the order of their names, and its dicts have arrays of one shape."""

    weight: jax.Array
    heads: dict
    ordered: OrderedDict
    layers: list
    key: jax.Array
    count: int
    label: str
    bias: np.ndarray


def model(seed):
    def array(number):
        return jnp.asarray(floats(3, seed=10 * seed + number))

    key = jax.random.PRNGKey(seed)
    layers = [eqx.nn.Linear(3, 2, use_bias=False, key=key), jax.nn.relu, eqx.nn.Dropout(0.125 * seed, inference=True)]
    heads, ordered = {"z": array(1), "a": array(2)}, OrderedDict(z=array(3), a=array(4))
    return Model(array(0).astype("bfloat16"), heads, ordered, layers, key, seed, "text", floats(3, seed=seed))


def leaves(tree):
    return [(type(leaf), bits(leaf)) for leaf in jax.tree.leaves(tree) if eqx.is_array_like(leaf)]


def serialise(name, tree, hyperparameters=None):
    with open(name, "wb") as file:
        if hyperparameters:
            file.write(json.dumps(hyperparameters).encode() + b"\n")
        eqx.tree_serialise_leaves(file, tree)


@pytest.mark.parametrize("name", ["model.eqx", "model", "model.npy", "model.eqx.gz"])
@pytest.mark.parametrize("hyperparameters", [None, HYPERPARAMETERS])
def test_leaves_open_by_position_under_any_name(name, hyperparameters):
    serialise(name, model(1), hyperparameters)
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(Path(name).read_bytes()))
    assert list(map(bits, ckport.load(name))) == [each for _, each in leaves(model(1))]
    assert ckport.open(name).metadata.properties.get("hyperparameters") == hyperparameters


def test_one_array_is_told_from_a_model_by_its_suffix():
    for name in ("one.eqx", "one.npy"):
        serialise(name, floats(3))
    assert (list(ckport.open("one.eqx")), list(ckport.open("one.npy"))) == ([(0,)], [()])


def test_a_live_model_is_loaded_with_its_optimizer():
    def state(seed):
        opt_state = optax.adam(1).init(eqx.filter(model(seed), eqx.is_inexact_array))
        return {"step": seed, "opt_state": opt_state, "model": model(seed)}

    serialise("state.eqx", state(1))
    found = ckport.load("state.eqx", like=state(2))
    assert leaves(found) == leaves(state(1)) and jax.tree.structure(found) == jax.tree.structure(state(1))
    assert found["model"].layers[1] is jax.nn.relu and found["model"].label == "text"


def test_a_file_of_only_the_arrays_gets_the_templates_numbers():
    serialise("model.eqx", eqx.filter(model(1), eqx.is_array))
    with pytest.warns(ckport.Note, match="only the model's arrays"):
        found = ckport.load("model.eqx", like=model(2))
    assert found.count == 2 and bits(found.heads["z"]) == bits(model(1).heads["z"])


@pytest.mark.parametrize("template", ["template.safetensors", "template.orbax"])
@pytest.mark.parametrize("how", ["option", "argument"])
def test_a_checkpoint_names_the_leaves_and_they_find_their_way_back(template, how):
    serialise("model.eqx", model(1), HYPERPARAMETERS)
    ckport.save(model(2), template)
    naming = {"like": template} if how == "argument" else {"src_format": f"equinox like={template}"}
    ckport.convert("model.eqx", "named.safetensors", **naming)
    named = ckport.load("named.safetensors")
    assert bits(named["heads"]["a"]) == bits(model(1).heads["a"]) and named["layers"][2]["p"] == 0.125
    ckport.convert("named.safetensors", "back.eqx")
    with open("back.eqx", "rb") as file:
        assert json.loads(file.readline()) == HYPERPARAMETERS
        assert leaves(eqx.tree_deserialise_leaves(file, model(2))) == leaves(model(1))


def test_a_live_tree_is_saved_as_equinox_loads_it():
    ckport.save({"z": model(1), "a": 1j, "big": 1 << 63}, "model.eqx")
    found = eqx.tree_deserialise_leaves("model.eqx", {"z": model(2), "a": 0j, "big": 0})
    assert leaves(found) == leaves({"z": model(1), "a": 1j, "big": 1 << 63})


def test_the_template_orders_what_is_written():
    linear = eqx.nn.Linear(1, 1, key=jax.random.key(0))
    np.savez("in.npz", bias=floats(1), weight=floats(1, 1))
    ckport.convert("in.npz", "out.eqx", like=linear)
    found = eqx.tree_deserialise_leaves("out.eqx", linear)
    assert (bits(found.bias), bits(found.weight)) == (bits(floats(1)), bits(floats(1, 1)))


def test_where_a_dict_may_have_been_a_class_the_order_is_said():
    tree = {"z": floats(2, seed=1), "a": floats(2, seed=2)}
    np.savez("in.npz", **tree)
    assert any("order=sorted" in note for note in ckport.convert("in.npz", "stored.eqx").notes)
    assert leaves(eqx.tree_deserialise_leaves("stored.eqx", list(tree.values()))) == leaves(list(tree.values()))
    ckport.convert("in.npz", "sorted.eqx", dst_format="equinox order=sorted")
    assert leaves(eqx.tree_deserialise_leaves("sorted.eqx", tree)) == leaves(tree)
    with pytest.warns(ckport.Note, match="also fit"):
        ckport.load("sorted.eqx", like="in.npz")


class Attention(eqx.Module):
    query: jax.Array
    key: jax.Array

    def __init__(self):
        self.key, self.query = jnp.asarray(floats(2, seed=1)), jnp.asarray(floats(2, seed=2))


def test_a_pickle_does_not_prove_the_order_of_the_fields():
    eqx.tree_serialise_leaves("model.eqx", model := Attention())
    ckport.save(model, "plain.pkl")  # as a dict
    Path("object.pkl").write_bytes(pickle.dumps(model))  # with the key first
    with pytest.warns(ckport.Note, match="also fit"):
        assert bits(ckport.load("model.eqx", like="plain.pkl")["query"]) == bits(model.query)
    with pytest.warns(ckport.Note, match="also fit"):
        ckport.load("model.eqx", like="object.pkl")
    ckport.convert("plain.pkl", "out.eqx")
    assert eqx.tree_equal(eqx.tree_deserialise_leaves("out.eqx", model), model)
    assert any("stored order" in note for note in ckport.convert("object.pkl", "other.eqx").notes)


def test_an_order_that_safetensors_made_is_never_taken_in_silence():
    norm = eqx.nn.LayerNorm(2)
    safetensors.numpy.save_file({"weight": floats(2, seed=1), "bias": floats(2)}, "norm.safetensors")
    assert any("stored order" in note for note in ckport.convert("norm.safetensors", "out.eqx").notes)
    report = ckport.convert("norm.safetensors", "out.eqx", like=norm, overwrite=True)
    assert not any("stored order" in note for note in report.notes)
    assert bits(eqx.tree_deserialise_leaves("out.eqx", norm).bias) == bits(floats(2))
    with pytest.warns(ckport.Note, match="also fit"):
        ckport.load("out.eqx", like="norm.safetensors")


def test_the_shapes_tell_that_a_template_is_of_dicts():
    tree = {"z": floats(2), "a": floats(3)}
    serialise("model.eqx", tree)
    np.savez("template.npz", **tree)
    assert leaves(ckport.load("model.eqx", like="template.npz")) == leaves(tree)


def test_another_model_is_refused_and_the_advice_works():
    serialise("model.eqx", [floats(2), floats(3)])
    template = {"a": floats(2), "b": floats(4), "c": 1}
    with pytest.raises(
        ckport.Error, match=r"2 leaves and the template 3, and leaf 1 .* where 'b' has \[4\].*like=false"
    ):
        ckport.load("model.eqx", like=template)
    found = ckport.load("model.eqx", format="equinox like=false", transforms=["subtree 1"], like=floats(3, seed=1))
    assert bits(found) == bits(floats(3))


def test_typed_keys_are_their_data():
    def unwrap(file, leaf):
        jnp.save(file, jax.random.key_data(leaf))

    key = jax.random.key(5)
    eqx.tree_serialise_leaves("key.eqx", [key], unwrap)
    assert ckport.load("key.eqx", like=[jax.random.key(0)])[0] == key
    ckport.save([key], "ours.eqx")
    assert eqx.tree_deserialise_leaves("ours.eqx", [key], lambda f, _: jax.random.wrap_key_data(jnp.load(f)))[0] == key


def test_float8_needs_a_template_and_is_not_written():
    tree = [jnp.ones(2, "float8_e4m3fn")]
    serialise("model.eqx", tree)
    with pytest.warns(ckport.Note, match="like="):
        assert ckport.open("model.eqx").tensors[0,].dtype == "void8"
    assert leaves(ckport.load("model.eqx", like=tree)) == leaves(tree)
    with pytest.raises(ckport.Error, match="float8_e4m3fn, which equinox cannot record"):
        ckport.save(tree, "out.eqx")


def test_only_hyperparameters_become_a_first_line():
    serialise("in.eqx", [floats(2)], HYPERPARAMETERS)
    Path("other.json").write_text('{\n"depth": 2\n}')
    starts = {"": json.dumps(HYPERPARAMETERS).encode(), "=false": b"\x93NUMPY", "=other.json": b'{"depth": 2}\n\x93'}
    for value, start in starts.items():
        options = f"equinox hyperparameters{value}" if value else None
        ckport.convert("in.eqx", "out.eqx", dst_format=options, overwrite=True, strict=True)
        assert Path("out.eqx").read_bytes().startswith(start)
    other = ckport.Checkpoint.from_tree([floats(2)], metadata=ckport.Metadata(properties={"tokens": ["a"]}))
    assert "tokens" in ckport.save(other, "plain.eqx").losses[0]
    assert bits(eqx.tree_deserialise_leaves("plain.eqx", [floats(2)])[0]) == bits(floats(2))


def test_the_manuals_example():
    scope = follow("docs/equinox.md")
    assert "layers/0/weight" in np.load("named.npz")
    assert eqx.tree_equal(scope["restored"], eqx.tree_deserialise_leaves("again.eqx", scope["model"]), scope["model"])

"""Keras loads the files that ckport writes."""

from collections import OrderedDict

import h5py
import keras
import numpy as np
import pytest
from hypothesis import strategies as st

import ckport
from ckport import testing
from keras_models import nested, nested_by_name, randomized, weights
from support import CORPUS, bits, floats


class TestKeras(testing.FormatContract):
    format = "keras"

    def checkpoints(self):
        names = st.sampled_from(["w", "kernel:0", "vars", "0", "a.b", "x y", "é", "model_weights"])
        return testing.checkpoints(ckport.Holds(dtypes=[*ckport.dtypes.STANDARD, "bfloat16"]), names=names)


@pytest.fixture(scope="module")
def model():
    return nested()


def loaded(file):
    (fresh := nested(seed=1)).load_weights(file)
    return weights(fresh)


@pytest.mark.parametrize("names", ["file", "model"])
@pytest.mark.parametrize(("source", "result"), [("in.keras", "out.weights.h5"), ("in.h5", "out.h5")])
def test_a_keras_file_is_its_own_template(tmp_path, model, source, result, names):
    model.save(tmp_path / source)
    report = ckport.convert(tmp_path / source, tmp_path / result, src_format=f"names={names}")
    assert (loaded(tmp_path / result), report.notes) == (weights(model), ())
    assert not ckport.diff(*(ckport.open(tmp_path / name, format="names=model") for name in (source, result)))


def test_file_names_need_no_template(tmp_path, model):
    model.save_weights(tmp_path / "in.weights.h5")
    ckport.convert(tmp_path / "in.weights.h5", tmp_path / "between.safetensors")
    ckport.convert(tmp_path / "between.safetensors", tmp_path / "out.weights.h5")
    assert loaded(tmp_path / "out.weights.h5") == weights(model)


@pytest.mark.parametrize(("template", "result"), [("t.weights.h5",) * 2, ("t.keras", "t.weights.h5"), ("t.h5",) * 2])
def test_model_names_go_where_a_template_has_them(tmp_path, model, template, result):
    fresh = nested(seed=1)
    (fresh.save_weights if template.endswith(".weights.h5") else fresh.save)(tmp_path / template)
    arrays = zip(nested_by_name(model), model.get_weights(), strict=True)
    ckport.save(
        OrderedDict((name.replace("/", "."), array) for name, array in sorted(arrays)), source := tmp_path / "in.pt"
    )
    with pytest.raises(ckport.Error, match=r"apply the transform 'split \.'"):
        ckport.convert(source, tmp_path / "out" / result, like=tmp_path / template)
    with pytest.raises(ckport.Error, match="1 missing") as refusal:
        ckport.convert(source, tmp_path / result, like=tmp_path / template, transforms=["split .", "drop head/bias"])
    assert "missing: 'head/bias'" in refusal.value.details[0]
    ckport.convert(source, tmp_path / "out" / result, like=tmp_path / template, transforms=["split ."], strict=True)
    assert loaded(tmp_path / "out" / result) == weights(model)
    ckport.convert(tmp_path / "out" / result, tmp_path / "back.npz", src_format="names=model", strict=True)


def test_keras_2_weights_become_keras_3_weights(tmp_path, model):
    model.save(tmp_path / "old.h5")
    nested(seed=1).save_weights(template := tmp_path / "template.weights.h5")
    with pytest.raises(ckport.Error, match=r"Keras would not find .* Pass like"):
        ckport.convert(tmp_path / "old.h5", tmp_path / "new.weights.h5")
    ckport.convert(tmp_path / "old.h5", tmp_path / "new.weights.h5", src_format="names=model", like=template)
    assert loaded(tmp_path / "new.weights.h5") == weights(model)


def test_bfloat16_is_loaded_as_such(tmp_path):
    def dense(dtype):
        return keras.Sequential([keras.Input((300,)), keras.layers.Dense(500, dtype=dtype)])

    (wide := randomized(dense("float32"), 0)).save_weights(tmp_path / "in.weights.h5")
    ckport.convert(tmp_path / "in.weights.h5", tmp_path / "out.weights.h5", transforms=["cast bfloat16"])
    (narrow := dense("bfloat16")).load_weights(tmp_path / "out.weights.h5")
    assert weights(narrow) == [bits(array.astype("bfloat16")) for array in wide.get_weights()]


def test_a_whole_model_keeps_its_architecture_while_it_fits(tmp_path, model):
    model.save(file := tmp_path / "model.h5")
    ckport.convert(file, file, transforms=["cast float64"], overwrite=True)
    assert weights(keras.models.load_model(file)) == weights(model)
    report = ckport.convert(file, file, transforms=["drop model_weights/head"], overwrite=True)
    assert "architecture was left out" in report.losses[0]


def test_the_layout_of_transformers_is_rebuilt_from_paths_alone(tmp_path):
    original = CORPUS / "keras/keras2-weights-h5/weights.hdf5"
    # Sorted by name, a bias comes before its kernel.
    layers = {name: {name: dict(sorted(inner[name].items()))} for name, inner in ckport.load(original).items()}
    assert "by their order" in ckport.save(layers, tmp_path / "tf_model.h5").notes[0]
    with h5py.File(original) as theirs, h5py.File(tmp_path / "tf_model.h5") as ours:
        assert list(ours.attrs["layer_names"]) == ["stem", "norm", "head"]
        for layer in layers:
            names = list(ours[layer].attrs["weight_names"])
            assert names == [name.decode() for name in theirs[layer].attrs["weight_names"]]
            assert [bits(ours[layer][name][()]) for name in names] == [bits(theirs[layer][name][()]) for name in names]


def test_a_list_too_long_for_one_attribute_is_cut_as_keras_cuts_it(tmp_path):
    from keras.src.legacy.saving.legacy_h5_format import load_attributes_from_hdf5_group

    names = [f"w{number}/kernel:0" for number in reversed(range(4100))]
    ckport.save({"layer": {name: np.float32(0) for name in names}}, tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert load_attributes_from_hdf5_group(file["layer"], "weight_names") == names


def test_a_vocabulary_stays_one_dataset(tmp_path):
    with h5py.File(tmp_path / "in.weights.h5", "w") as file:
        file["layers/lookup/vars/0"], file["layers/dense/vars/0"] = ["a", "é"], floats(2)
    ckport.convert(tmp_path / "in.weights.h5", tmp_path / "out.weights.h5", strict=True)
    with h5py.File(tmp_path / "out.weights.h5") as file:
        assert list(file["layers/lookup/vars/0"]) == [b"a", "é".encode()]


@pytest.mark.parametrize(
    ("names", "file", "message"),
    [
        (["a//b"], "x.h5", "cannot be a path"),
        (["a", "a/b"], "x.h5", "both a dataset"),
        (["w"], "x.keras", "End the name"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, names, file, message):
    with pytest.raises(ckport.Error, match=message):
        ckport.save({name: floats(2) for name in names}, tmp_path / file)
    assert not list(tmp_path.iterdir())


def test_a_dataset_of_records_does_not_stop_the_weights(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["log/table"], file["dense/w"] = np.zeros(2, [("step", "i4"), ("loss", "f4")]), floats(2)
    assert "'log/table'" in ckport.convert(tmp_path / "in.h5", tmp_path / "out.h5").losses[0]
    with h5py.File(tmp_path / "out.h5") as file:
        assert bits(file["dense/w"][()]) == bits(floats(2))


def test_the_advice_for_a_compiled_template_works(tmp_path):
    model = randomized(keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")]), 0)
    model.compile("adam", "mse")
    model.save_weights(compiled := tmp_path / "compiled.weights.h5")
    np.savez(source := tmp_path / "in.npz", **{"fc/kernel": floats(3, 2), "fc/bias": floats(2)})
    with pytest.raises(ckport.Error, match="convert the template with 'drop optimizer'"):
        ckport.convert(source, out := tmp_path / "out.weights.h5", like=compiled)
    ckport.convert(compiled, template := tmp_path / "template.weights.h5", transforms=["drop optimizer"])
    ckport.convert(source, out, like=template)
    model.load_weights(out)
    assert bits(model.layers[0].kernel.numpy()) == bits(floats(3, 2))

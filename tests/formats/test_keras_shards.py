"""Keras's shards open as the weights that it saves in one file."""

import json
import shutil
import zipfile

import h5py
import keras
import pytest

import ckport
from keras_models import nested, weights

SHARD = 40 / 1024**3  # in GB: a kernel and its bias do not fit in one


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keras")
    (directory / "shards").mkdir()
    (model := nested()).save_weights(directory / "shards/model.weights.json", max_shard_size=SHARD)
    model.save_weights(directory / "whole.weights.h5")
    return directory


@pytest.fixture
def shards(original, tmp_path):
    return shutil.copytree(original / "shards", tmp_path / "shards")


@pytest.mark.parametrize("names", ["file", "model"])
@pytest.mark.parametrize("name", ["", "model.weights.json", "model_00000.weights.h5", "model_00002.weights.h5"])
def test_any_file_opens_the_set(original, shards, name, names):
    places = shards / name, original / "whole.weights.h5"
    assert not ckport.diff(*(ckport.open(place, format=f"names={names}") for place in places))


def test_shards_are_joined_beside_themselves(shards):
    before = {file.name for file in shards.iterdir()}
    ckport.convert(shards / "model.weights.json", shards / "model.weights.h5", strict=True)
    (fresh := nested(seed=1)).load_weights(shards / "model.weights.h5")
    assert weights(fresh) == weights(nested())
    assert {file.name for file in shards.iterdir()} == {*before, "model.weights.h5"}


def test_shards_in_an_archive_are_joined(original, shards, tmp_path):
    with zipfile.ZipFile(tmp_path / "in.keras", "w") as archive:
        archive.writestr("metadata.json", "{}")
        for file in shards.iterdir():
            archive.write(file, file.name)
    assert not ckport.diff(tmp_path / "in.keras", original / "whole.weights.h5")


@pytest.mark.parametrize("name", ["", "model_00000.weights.h5"])
def test_a_missing_shard_is_named(shards, name):
    (shards / "model_00001.weights.h5").unlink()
    with pytest.raises(ckport.Damaged, match=r"missing: model_00001\.weights\.h5"):
        ckport.open(shards / name)


def test_a_shard_of_another_save_is_named(original, shards):
    shutil.copy(shards / "model_00000.weights.h5", shards / "model_00003.weights.h5")
    with pytest.raises(ckport.Damaged, match=r"model_00003\.weights\.h5 lacks"):
        ckport.open(shards)
    shutil.copy(original / "whole.weights.h5", shards / "model_00003.weights.h5")
    with pytest.raises(ckport.Damaged, match=r"is in both .* and model_00003\.weights\.h5"):
        ckport.open(shards)


def test_an_index_leads_nowhere_else(shards):
    (shards / "model.weights.json").write_text('{"weight_map": {"/vars": "../whole.weights.h5"}}')
    with pytest.raises(ckport.Error, match="leads outside"):
        ckport.open(shards)


def test_sharded_epochs_are_a_run(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    for epoch in (9, 10):
        model.save_weights(tmp_path / f"epoch_{epoch}.weights.json", max_shard_size=SHARD)
    assert (ckport.steps(tmp_path), len(ckport.open(tmp_path).tensors)) == ([9, 10], 2)


@pytest.fixture
def of_transformers(tmp_path):
    """As transformers 4 cuts a model up: each dataset lacks the first scope of the name that the index has."""
    files = {}
    for number, name in enumerate(["bert/pooler/dense/bias:0", "classifier/bias:0"], 1):
        files[f"tf_bert_model/{name}"] = file = f"tf_model-{number:05}-of-00002.h5"
        with h5py.File(tmp_path / file, "w") as shard:
            shard[name], shard.attrs["layer_names"] = [float(number)], [name.encode()]
    (tmp_path / "tf_model.h5.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
    return tmp_path


@pytest.mark.parametrize("name", ["tf_model.h5.index.json", "tf_model-00002-of-00002.h5"])
def test_transformers_shards_open_as_one(of_transformers, name):
    with ckport.open(of_transformers / name) as ckpt:
        found = {"/".join(path): tensor.numpy().tolist() for path, tensor in ckpt.tensors.items()}
    assert found == {"bert/pooler/dense/bias:0": [1.0], "classifier/bias:0": [2.0]}


def test_one_of_transformers_shards_is_not_taken_for_the_model(of_transformers):
    first, second = sorted(of_transformers.glob("*.h5"))
    shutil.copy(first, second)
    with pytest.raises(ckport.Damaged, match="lacks tf_bert_model/classifier/bias:0"):
        ckport.open(first)
    (of_transformers / "tf_model.h5.index.json").unlink()
    with pytest.raises(ckport.Error, match="It is one shard"):
        ckport.convert(first, of_transformers / "out.npz")

"""names=model, judged by the names that Keras gives its variables."""

import shutil
import zipfile

import h5py
import keras
import pytest
from keras import layers

import ckport
from keras_models import by_name, nested, nested_by_name, randomized
from support import CORPUS, bits, floats


def named(source):
    with ckport.open(source, format="names=model") as ckpt:
        return {"/".join(path): bits(tensor.numpy()) for path, tensor in ckpt.tensors.items()}


def saved(model, file):
    (model.save_weights if file.name.endswith(".weights.h5") else model.save)(file)
    return file


@pytest.fixture(scope="module")
def every_layer():
    tokens, image, volume = keras.Input((4,), dtype="int32"), keras.Input((4, 4, 2)), keras.Input((2, 2, 2, 2))
    text = layers.Embedding(9, 4, name="words")(tokens)
    on_text = [
        layers.Dense(2, use_bias=False), layers.Dense(2, trainable=False),
        layers.EinsumDense("abc,cd->abd", (4, 2), None, "d"),
        layers.Conv1D(2, 1), layers.Conv1DTranspose(2, 1), layers.DepthwiseConv1D(1), layers.SeparableConv1D(2, 1),
        layers.LSTM(2), layers.GRU(2), layers.SimpleRNN(2, use_bias=False), layers.Bidirectional(layers.LSTM(2)),
        layers.BatchNormalization(trainable=False), layers.LayerNormalization(), layers.GroupNormalization(2),
        layers.RMSNormalization(), layers.PReLU(), layers.Normalization(),
    ]  # fmt: skip
    attention = [layers.MultiHeadAttention(2, 2), layers.GroupQueryAttention(2, 2, 1, use_bias=False)]
    on_image = [
        layers.Conv2D(2, 1),
        layers.Conv2DTranspose(2, 1),
        layers.SeparableConv2D(2, 1),
        layers.DepthwiseConv2D(1),
        layers.ConvLSTM1D(2, 1),
    ]
    outputs = [layer(text) for layer in on_text] + [layer(text, text) for layer in attention]
    outputs += [layer(image) for layer in on_image] + [layers.Conv3D(2, 1)(volume)]
    return randomized(keras.Model([tokens, image, volume], outputs), 0)


@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5", "model.h5"])
def test_each_variable_has_its_path(tmp_path, every_layer, file):
    assert named(saved(every_layer, tmp_path / file)) == by_name(every_layer)
    assert named(saved(model := nested(), tmp_path / file)) == nested_by_name(model)


def test_an_archive_without_names_in_its_weights_takes_them_from_its_config(tmp_path):
    shutil.unpack_archive(saved(model := nested(), tmp_path / "model.keras"), tmp_path / "model", "zip")
    with h5py.File(tmp_path / "model/model.weights.h5", "a") as file:
        file.visititems(lambda _, item: item.attrs.clear())
    assert named(tmp_path / "model") == nested_by_name(model)
    assert "sequential/dense/kernel" in named(tmp_path / "model/model.weights.h5")


def test_a_config_tells_both_directions_of_a_recurrent_layer(tmp_path):
    model = keras.Sequential([keras.Input((2, 3)), layers.Bidirectional(layers.GRU(2, name="gru"), name="both")])
    shutil.unpack_archive(saved(model, tmp_path / "model.keras"), tmp_path / "model", "zip")
    with h5py.File(tmp_path / "model/model.weights.h5", "a") as file:
        file.visititems(lambda _, item: item.attrs.clear())
    expected = {name.replace("gru_cell", "cell"): array for name, array in by_name(model).items()}
    assert named(tmp_path / "model") == expected


def test_what_only_a_config_tells_is_not_guessed(tmp_path):
    norms = [layers.BatchNormalization(scale=False, name="bn"), layers.LayerNormalization(center=False, name="ln")]
    model = randomized(keras.Sequential([keras.Input((3,)), *norms], name="net"), 0)
    assert named(saved(model, tmp_path / "model.keras")) == by_name(model)
    found = named(saved(model, tmp_path / "model.weights.h5"))
    assert list(found) == ["bn/0", "bn/moving_mean", "bn/moving_variance", "ln/0"]


def test_a_quantized_layer_and_an_optimizer_keep_their_indices(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, use_bias=False, name="fc")])
    model.quantize("int8")
    model.compile("sgd", "mse")
    assert list(named(saved(model, tmp_path / "model.weights.h5"))) == ["fc/0", "fc/1", "optimizer/0", "optimizer/1"]


class Affine(layers.Layer):
    def build(self, shape):
        self.b, self.w = self.add_weight((3,), name="b"), self.add_weight((3, 3), name="w")

    def call(self, x):
        return x @ self.w + self.b


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.a, self.b = layers.Dense(3, name="fc"), Affine(name="mine")
        self.blocks = [layers.Dense(3, name="twin"), layers.Dense(3, use_bias=False, name="twin")]
        self.c, self.d = layers.Dense(3, use_bias=False, name="head"), layers.BatchNormalization(name="bn")
        self.e = layers.Embedding(2, 3, name="embedding_4")

    def call(self, x):
        return self.d(self.c(self.blocks[1](self.blocks[0](self.b(self.a(x)))))) + self.e(x[:, 0] * 0)


def test_the_layers_in_a_subclassed_models_attributes_are_told_by_their_shapes(tmp_path):
    (model := Subclassed())(floats(1, 3))
    with pytest.warns(ckport.Note, match="does not give the classes of fc, bn, embedding_4"):
        found = named(saved(randomized(model, 0), tmp_path / "model.weights.h5"))
    names = ["fc/kernel", "fc/bias", "mine/0", "mine/1", "twin/kernel", "twin/bias", "twin#2/kernel", "head/0"]
    names += ["bn/gamma", "bn/beta", "bn/moving_mean", "bn/moving_variance", "embedding_4/embeddings"]
    assert found == dict(zip(names, (bits(each.numpy()) for each in model.weights), strict=True))


def test_keras_2_has_no_doubled_scopes():
    found = list(named(CORPUS / "keras/keras2-model-h5/model.h5"))
    assert found[:3] == ["stem/kernel", "stem/bias", "norm/gamma"]
    assert "optimizer/Adam/iterations" in found


def test_names_that_would_clash_stay_as_in_the_file(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.attrs["layer_names"] = ["a", "b"]
        file.update({name: floats(2) for name in ("a/a/w:0", "a/x/a/w:0", "b/b_1/w:0")})
    assert list(named(tmp_path / "in.h5")) == ["a/a/w:0", "a/x/a/w:0", "b/w"]


@pytest.mark.parametrize("config", ["[]", '{"class_name": "A", "config": {"layers": [3, {"class_name": 1}]}}'])
def test_a_config_of_another_form_is_not_used(tmp_path, config):
    with zipfile.ZipFile(tmp_path / "in.keras", "w") as archive:
        archive.writestr("config.json", config)
        archive.write(CORPUS / "keras/keras3-weights-h5/model.weights.h5", "model.weights.h5")
    assert "head/kernel" in named(tmp_path / "in.keras")

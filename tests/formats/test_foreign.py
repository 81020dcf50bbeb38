"""A sound file of a format that is not read is named, and never called damaged."""

import gzip
import pickle
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

import ckport
from support import bits, floats

pytestmark = pytest.mark.usefixtures("here")
WEIGHTS = floats(200).tobytes()
OPENVINO = b'<?xml version="1.0"?>\n<net name="model" version="11">'
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
# A name, how the file starts, and what it must be called.
STARTS = [
    ("download", b"\x1c\0\0\0TFL3", "TFLite"),
    ("model.pte", b"\x1c\0\0\0ET12", "ExecuTorch"),
    ("model.ff", b"(\0\0\0PTMF", "PyTorch Mobile"),
    ("graph.pbtxt", b'node {\n  name: "x"\n', "TensorFlow graph in text form"),
    ("model.ort", b"\x14\0\0\0ORTM", "ONNX Runtime"),
    ("net.caffemodel", b"\n\x05LeNet\xa2\x06\x10\n\x04conv\x12\x0bConvolution", "Caffe"),
    ("download", struct.pack("<3i3si", 4, 1, 3, b"V 1", 13) + b"nn.Sequential", "Torch7"),
    ("table.dat", struct.pack("<5i", 3, 1, 2, 2, 5) + b"model", "Torch7"),
    ("resnet-0000.params", struct.pack("<3QI", 0x112, 0, 2, 0xF993FAC9), "MXNet"),
    ("conv1_weights", struct.pack("<IQIi", 0, 0, 0, 4) + b"\x08\x05\x10\x40", "Paddle"),
    ("inference.pdmodel", b"\n\x80\x01\x08\0\x10\xff", "Paddle"),
    ("model.mlmodel", b"\x08\x04\x12\x20", "Core ML"),
    ("model.engine", b"ftrt\0\0\0\0", "TensorRT"),
    ("ggml-base.bin", b"lmgg", "GGML"),
    ("yolov3.weights", struct.pack("<3iq", 0, 2, 0, 1000), "Darknet"),
    ("model.ubj", b"{L\0\0\0\0\0\0\0\x07learner{", "XGBoost"),
    ("model.txt", b"tree\nversion=v4\nnum_class=1\n", "LightGBM"),
    ("model.xml", OPENVINO, "OpenVINO"),
    ("model.json", b'{"format": "layers-model"', "TensorFlow.js"),
    ("net.ckpt", b"\n\x80\x07\n\x09fc.weight\x12\xf0\x06\x08\x0a\x08\x14\x12\x07Float32\x1a", "MindSpore"),
    ("weights.7z", b"7z\xbc\xaf'\x1c\0\x04", "7z"),
]


def refusal(place, **options):
    with pytest.raises(ckport.Error) as caught:
        ckport.open(place, **options)
    return caught.value


def assert_named(place, word, **options):
    error = refusal(place, **options)
    assert word in error.cause and error.remedy and not isinstance(error, ckport.Damaged)


@pytest.mark.parametrize(("name", "start", "word"), STARTS)
def test_it_is_named(name, start, word):
    Path(name).write_bytes(start + WEIGHTS)
    assert_named(name, word)


def test_also_in_a_directory_compressed_or_under_a_wrong_format():
    Path("model").mkdir()
    Path("model/net.tflite").write_bytes(b"\x1c\0\0\0TFL3" + WEIGHTS)
    Path("net.gz").write_bytes(gzip.compress(Path("model/net.tflite").read_bytes()))
    for place, format in (("model", None), ("net.gz", None), ("model/net.tflite", "torch")):
        assert_named(place, "TFLite", format=format)


def test_bare_weights_are_told_by_the_graph_beside_them():
    Path("openvino_model.bin").write_bytes(WEIGHTS)
    assert "If it" in refusal("openvino_model.bin").remedy  # nothing shows whether it is damaged
    Path("openvino_model.xml").write_bytes(OPENVINO)
    assert_named("openvino_model.bin", "OpenVINO")


@pytest.mark.parametrize("name", ["net.caffemodel", "net.t7", "model.mlmodel", "model.engine", "model.pdiparams"])
def test_a_pointer_is_not_taken_for_what_its_name_says(name):
    Path(name).write_bytes(LFS)
    assert "Git LFS" in refusal(name).cause


@pytest.mark.parametrize("version", ["4", "5"])
def test_the_advice_for_matlab_works(version):
    scipy.io.savemat("net.mat", {"w": floats(2, 3)}, format=version)
    assert_named("net.mat", "MATLAB")
    assert "scipy.io.loadmat" in refusal("net.mat").remedy
    np.savez("net.npz", w=scipy.io.loadmat("net.mat")["w"])
    assert bits(ckport.load("net.npz")["w"]) == bits(floats(2, 3))


def test_matlabs_hdf5_is_not_taken_for_keras():
    with h5py.File("net.mat", "w", userblock_size=512) as file:
        file["w"] = floats(2)
    with open("net.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file, Platform: GLNXA64")
    assert_named("net.mat", "MATLAB 7.3")


@pytest.mark.parametrize("name", ["model.pdparams", "ckpt.t7"])
def test_what_is_a_pickle_opens_whatever_its_name(name):
    Path(name).write_bytes(pickle.dumps({"w": floats(2), "StructuredToParameterName@@": {"w": "linear_0.w_0"}}))
    assert bits(ckport.load(name)["w"]) == bits(floats(2))

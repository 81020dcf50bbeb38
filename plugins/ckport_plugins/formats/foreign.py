"""Well-known formats that ckport does not read. Their files are sound, and the user needs a way from there to here."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ckport import Error, Location


class _Foreign(NamedTuple):
    what: str
    remedy: str
    start: bytes | None = None  # a regular expression for a file's first bytes
    names: str | None = None  # one for the end of its name
    beside: Callable[[Location], bool] | None = None  # a test of its neighbours, where neither is proof

    def matches(self, file: Location) -> bool:
        return (
            (self.start is None or re.match(self.start, file.head, re.DOTALL) is not None)
            and (self.names is None or re.search(f"({self.names})$", file.name, re.IGNORECASE) is not None)
            and (self.beside is None or self.beside(file))
        )


def _with_sibling(suffix: str, start: bytes) -> Callable[[Location], bool]:
    def test(file: Location) -> bool:
        sibling = file.parent / f"{file.name.rpartition('.')[0]}{suffix}"
        return re.match(start, sibling.head, re.DOTALL) is not None

    return test


def _via(loader: str) -> str:
    return f"Get its arrays with {loader}, save them with numpy.savez, and name that file."


_ORIGINAL = "Name the checkpoint that it was made from."
_TREES = "It holds decision trees and no tensors, so there is nothing to convert."
#: A pointer or an error page may stand under any name, and is text.
_BINARY = rb".{0,256}?[\x00-\x08\x0e-\x1f]"
_OPENVINO_XML, _NCNN_PARAM = rb"(<\?xml[^>]*>)?\s*<net\s", rb"7767517\r?\n"
_MINDSPORE_START = rb"\n.{1,5}\n.{1,200}?\x12.{2,40}?\x12.(B?Float|U?Int)\d"  # a name, a shape and a dtype

_TFLITE = ("a TFLite (LiteRT) model", _via("the get_tensor method of ai_edge_litert's Interpreter"))
_CAFFE = ("a Caffe model", _via("caffe.Net's params or OpenCV's cv2.dnn.readNetFromCaffe"))
_TORCH7 = ("a Torch7 (Lua) file", _via("torchfile.load"))
_PADDLE = ("a PaddlePaddle inference model", "Load it with paddle.jit.load, and paddle.save its state_dict().")
_CORE_ML = ("a Core ML model", _via("coremltools.optimize.coreml.get_weights_metadata"))
_TENSORRT = ("a TensorRT engine, which is compiled for one kind of GPU", _ORIGINAL)
_OPENVINO = ("part of an OpenVINO model", _via("openvino.Core().read_model, from its Constant nodes"))
_NCNN = ("part of an ncnn model", _ORIGINAL)
_XGBOOST = ("an XGBoost model", _TREES)

#: Those that content alone proves come first.
_FORMATS = [
    _Foreign(*_TFLITE, rb".{4}TFL3"),
    _Foreign("an ExecuTorch program", _ORIGINAL, rb".{4}ET\d\d"),
    _Foreign("a PyTorch Mobile flatbuffer", _ORIGINAL, rb".{4}PTMF"),
    _Foreign(
        "a TensorFlow graph in text form",
        "If it is frozen, save it with tf.io.write_graph and as_text=False. Otherwise its weights are in a checkpoint.",
        rb'node \{\s+name: "',
    ),
    _Foreign("an ONNX Runtime (ORT) model", "Name the .onnx file that it was made from.", rb".{4}ORTM"),
    _Foreign("a MATLAB 7.3 MAT-file", _via("mat73.loadmat or h5py"), rb"MATLAB 7\.3 MAT-file"),
    _Foreign("a MATLAB MAT-file", _via("scipy.io.loadmat"), rb"MATLAB \d\.\d MAT-file"),
    _Foreign("an MXNet parameter file", _via("mxnet.nd.load"), rb"\x12\x01\0{14}"),
    # An object's type and index, and then the version of its class, or a table's size and the type of its first key.
    _Foreign(*_TORCH7, rb"\x04\0\0\0\x01\0\0\0.\0\0\0(V \d|nn\.|torch\.)|\x03\0\0\0\x01\0\0\0...\0[\x01\x02]\0\0\0"),
    _Foreign(*_TENSORRT, rb"[pf]trt.{1,3}\0"),
    _Foreign(
        "a GGML file from before GGUF",
        "For a Llama, llama.cpp's convert_llama_ggml_to_gguf.py makes a GGUF of it. Otherwise name the checkpoint "
        "that it was made from.",
        rb"lmgg|fmgg|tjgg|algg",
    ),
    _Foreign(*_OPENVINO, _OPENVINO_XML),
    _Foreign(*_NCNN, _NCNN_PARAM),
    _Foreign(*_XGBOOST, rb'binf|\{L\0{7}.(learner|Config|Model)|\{\s*"learner"\s*:'),
    _Foreign("a LightGBM model", _TREES, rb"tree\r?\nversion=v\d"),
    _Foreign("a CatBoost model", _TREES, rb"CBM1"),
    _Foreign(
        "a TensorFlow.js model",
        "tensorflowjs_converter makes a Keras file of a layers model.",
        rb'\{\s*"(format"\s*:\s*"(layers|graph)-model|modelTopology)"',
    ),
    _Foreign("an OpenCV storage file", _via("cv2.FileStorage"), rb"<\?xml.*<opencv_storage"),
    _Foreign("a 7z or RAR archive", "Unpack it, and name the checkpoint inside.", rb"7z\xbc\xaf'\x1c|Rar!\x1a\x07"),
    _Foreign("a TensorBoard log", "Name a checkpoint of the run instead.", _BINARY, r"tfevents\..*"),
    _Foreign("a MATLAB 4 MAT-file", _via("scipy.io.loadmat"), rb"..\0\0.{8}[\0\x01]\0\0\0.\0\0\0[A-Za-z]", r"\.mat"),
    _Foreign(*_CAFFE, rb"\n.{0,128}?(\x12|\x1a|\xa2\x06)|\x12|\xa2\x06", r"\.caffemodel"),
    _Foreign("a Caffe solver's state", "The weights are in the .caffemodel beside it.", _BINARY, r"\.solverstate"),
    _Foreign(*_TORCH7, _BINARY, r"\.t7"),
    _Foreign(*_PADDLE, _BINARY, r"\.pdiparams|\.pdmodel|^__params__|^__model__"),
    # Each tensor starts with a version, a count of offset tables, another version, and a message that gives its type.
    _Foreign(*_PADDLE, rb"\0{16}.\0\0\0\x08.\x10"),
    _Foreign(*_CORE_ML, _BINARY, r"\.mlmodel"),
    _Foreign(*_TENSORRT, _BINARY, r"\.(engine|plan|trt)"),
    _Foreign(*_OPENVINO, None, r"\.bin", _with_sibling(".xml", _OPENVINO_XML)),
    _Foreign(*_NCNN, None, r"\.bin", _with_sibling(".param", _NCNN_PARAM)),
    _Foreign("a MindSpore checkpoint", "mindspore.ckpt_to_safetensors converts it.", _MINDSPORE_START, r"\.ckpt"),
    # Its major and minor version and its revision.
    _Foreign(
        "a Darknet weights file, which has neither names nor shapes",
        _via("cv2.dnn.readNetFromDarknet and the model's .cfg"),
        rb"\0\0\0\0[\x01\x02]\0\0\0.\0\0\0",
        r"\.weights|\.backup|\.conv\.\d+",
    ),
]
_LOOKED_AT = 8  # files of a directory, each of which may cost a request
_WEIGHTS = re.compile(r".*\.(tflite|pte|ort|caffemodel|t7|params|pdiparams|mlmodel|engine|plan|xml|param|weights|mat)")


def diagnose(source: Location) -> Error | None:
    """Why a file or a directory that no format has claimed cannot be read, if it is one of these."""
    if not source.is_dir():
        found = _find(source)
        return found and Error(f"it is {found.what}. ckport does not read that", remedy=found.remedy)
    if source.name.lower().endswith((".mlpackage", ".mlmodelc")):
        return Error(f"it is {_CORE_ML[0]}. ckport does not read that", remedy=_CORE_ML[1])
    if any((source / name).is_file() for name in (".zarray", ".zgroup", "zarr.json")):
        remedy = f"{_via('zarr.open')} If it is inside a checkpoint, name that instead."
        return Error("it is a bare Zarr array or group. ckport does not read that", remedy=remedy)
    for name in list(filter(_WEIGHTS.fullmatch, source.names()))[:_LOOKED_AT]:
        if (found := _find(source / name)) is not None:
            return Error(f"its {name} is {found.what}. ckport does not read that", remedy=found.remedy)
    return None


def _find(file: Location) -> _Foreign | None:
    return next((each for each in _FORMATS if each.matches(file)), None) if file.head else None

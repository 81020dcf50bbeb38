"""joblib's files, as joblib itself loads them."""

import importlib.util
import pickle
import shutil
import zlib
from pathlib import Path

import joblib
import ml_dtypes
import numpy as np
import pytest

import ckport
from support import bits, floats

pytestmark = pytest.mark.usefixtures("here")
EARLY = Path(__file__).parent / "pickles"
ARRAYS = {
    "plain": floats(70, 30),
    "fortran": np.asfortranarray(floats(3, 5, seed=1)),
    "strided": floats(6, 6, seed=2)[::2, 1::3],
    "big-endian": np.arange(5, dtype=">i4"),
    "bfloat16": floats(3).astype(ml_dtypes.bfloat16),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3)),
    "classes": np.array(["cat", "dog"]),
}


class Estimator:
    def __init__(self):
        self.labels_ = np.array(["no", floats(2)], object)
        self.nodes_ = np.array([(1, 0.5), (-1, 2.0)], [("left", "i8"), ("threshold", "f8")])
        self.coef_ = floats(2, 3)


def assert_same_arrays(found, wanted):
    native = {key: array.astype(array.dtype.newbyteorder("=")) for key, array in wanted.items()}
    assert {key: bits(array) for key, array in found.items()} == {key: bits(array) for key, array in native.items()}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("compress", [0, ("zlib", 1), ("zlib", 9), "gzip", "bz2", "lzma", "xz", "lz4"], ids=str)
def test_every_compressor_gives_what_joblib_loads(compress, protocol):
    joblib.dump(ARRAYS, "model", compress=compress, protocol=protocol)
    assert_same_arrays(ckport.load("model"), joblib.load("model"))

    content = Path("model").read_bytes()
    Path("cut").write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(ckport.Damaged):
        ckport.load("cut")


def test_an_estimator_keeps_its_objects_and_structures():
    joblib.dump(model := Estimator(), "model.joblib")
    found = ckport.load("model.joblib")
    assert found["labels_"][0] == "no" and bits(found["labels_"][1]) == bits(model.labels_[1])
    assert (found["nodes_"]["left"].tolist(), found["nodes_"]["threshold"].tolist()) == ([1, -1], [0.5, 2])
    assert bits(found["coef_"]) == bits(model.coef_)
    assert not ckport.convert("model.joblib", "out.npz").losses


def test_joblib_loads_what_is_written_under_its_suffix():
    ckport.save(ARRAYS, "model.joblib")
    assert_same_arrays(joblib.load("model.joblib"), ARRAYS)


@pytest.mark.parametrize("name", ["joblib-0.9.pkl", "joblib-0.9-zlib.pkl", "joblib-1.1.pkl"])
def test_earlier_layouts_give_what_joblib_loads(name):
    found, wanted = ckport.load(EARLY / name), joblib.load(EARLY / name)
    assert found.pop("objects") == wanted.pop("objects").tolist()
    assert_same_arrays(found, wanted)


def test_a_pickle_without_its_side_files_is_a_piece():
    shutil.copy(EARLY / "joblib-0.9.pkl", "alone.pkl")
    with pytest.raises(ckport.Error, match=r"joblib saved 'kernel'.* in files of their own"):
        ckport.convert("alone.pkl", "out.npz")


def test_a_second_zlib_stream_is_not_overlooked():
    streams = (zlib.compress(pickle.dumps({"w": floats(size)})) for size in (100, 2))
    Path("two").write_bytes(b"".join(streams))
    assert "after the end of the first pickle" in ckport.convert("two", "out.npz").losses[0]


def test_without_lz4_the_extra_is_named(monkeypatch):
    joblib.dump(ARRAYS, "model", compress="lz4")
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "lz4" else find(name))
    with pytest.raises(ckport.Error, match=r"ckport\[lz4\]"):
        ckport.load("model")

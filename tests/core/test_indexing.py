"""A string is a key, and a tensor acts like an array."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

from ckport import Checkpoint, Data, Tensor

ARRAY = np.arange(4 * 5 * 6, dtype="f4").reshape(4, 5, 6)
TENSORS = [
    Tensor.from_array(ARRAY),
    Tensor.from_array(ARRAY.T.copy()).transpose((2, 1, 0)),
    Tensor.from_function(np.negative, Tensor.from_array(-ARRAY), elementwise=True),
]


def test_a_string_is_a_key():
    ckpt = Checkpoint.from_tree({"norm.weight": ARRAY, "layers": [{"fc/b": ARRAY + 1}], "loss": [0.5] * 999, "a\\/": 1})
    assert ckpt["norm.weight"] is ckpt["norm.weight",] is ckpt.tensors["norm.weight"] is ckpt.get("norm.weight")
    inner = ckpt["layers", 0, "fc/b"]
    assert inner is ckpt["layers/0/fc/b"] is ckpt["layers"][0]["fc/b"] is ckpt.tensors.get("layers/0/fc/b")
    assert (ckpt["loss/998"], ckpt["a\\/"], ckpt.children("layers")) == (0.5, 1, [0])
    assert "layers/0" in ckpt and "norm.weight" in ckpt.tensors
    assert not any(name in ckpt or name in ckpt.tensors for name in ("", "norm", "loss/999", "layers/00"))
    assert ckpt.get("norm", 7) == 7 and ("layers",) not in ckpt


def test_a_missing_name_is_a_key_error_with_a_suggestion():
    with pytest.raises(KeyError, match=r"Did you mean 'norm\.weight'") as caught:
        Checkpoint({"norm.weight": ARRAY})["norm.wieght"]
    assert caught.value.args == ("norm.wieght",)


def test_methods_that_take_a_path_take_a_string():
    ckpt = Checkpoint({"w": ARRAY}).graft("head/inner", Checkpoint({"b": ARRAY}))
    changed = pickle.loads(pickle.dumps(ckpt.map_tensors(lambda tensor: tensor.reshape([120]), ["head/inner/b"])))
    assert {path: leaf.ndim for path, leaf in changed.items()} == {("w",): 3, ("head", "inner", "b"): 1}


def assert_as_numpy(index):
    wanted = ARRAY[index]
    for tensor in TENSORS:
        found = tensor[index]
        assert (type(found), found.dtype, found.shape) == (type(wanted), wanted.dtype, wanted.shape)
        assert np.array_equal(found, wanted)


@given(arrays.basic_indices(ARRAY.shape, allow_newaxis=True) | arrays.integer_array_indices(ARRAY.shape))
def test_an_index_gives_what_numpy_gives(index):
    assert_as_numpy(index)


@pytest.mark.parametrize(
    "index", [[3, 0, 0, -1], [], ARRAY > 50, ARRAY[:, 0, 0] > 50, np.s_[1, :, [0, 5]], np.s_[..., [4, 1]], True]
)
def test_so_do_lists_and_masks(index):
    assert_as_numpy(index)


@pytest.mark.parametrize("index", [4, -5, [0, 9], (0, 0, 0, 0), 1.5, "a", (..., ...), [True]])
def test_a_wrong_index_is_an_index_error(index):
    with pytest.raises(IndexError):
        TENSORS[0][index]


def test_only_the_rows_that_are_asked_for_are_read():
    read = []

    def row(number):
        return Data.stream(400, lambda: read.append(number) or [np.full(100, number, "f4").tobytes()])

    tensor = Tensor("float32", (1000, 100), Data.join(map(row, range(1000))))
    assert tensor[[900, 2], 0].tolist() == [900, 2] and tensor[10:12].shape == (2, 100)
    assert set(read) == {2, 900, 10, 11}


def test_numpy_takes_a_tensor():
    tensor = Tensor.from_array(np.array([1, 2], ml_dtypes.bfloat16))
    assert np.asarray(tensor).dtype == ml_dtypes.bfloat16 and np.asarray(tensor, "f8").tolist() == [1, 2]
    assert (len(tensor), np.stack([tensor, tensor]).shape) == (2, (2, 2))
    assert (int(Tensor.from_array(np.int64(7))), float(tensor.slice(0, 1, 2))) == (7, 2)
    assert Tensor.from_array(np.float32(0)) and Tensor.from_array(np.zeros(0))


def test_a_tensor_without_axes_is_not_taken_for_an_empty_one():
    assert [row.tolist() for row in TENSORS[0]] == ARRAY.tolist()
    with pytest.raises(TypeError, match="without axes"):
        sum(Tensor.from_array(np.float32(3)))

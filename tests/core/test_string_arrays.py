"""An array of strings goes to a format without such arrays as a list of them does, and comes back an array."""

import json

import flax.serialization
import numpy as np
import pytest
import safetensors.numpy
import torch

import ckport
from support import bits, floats

pytestmark = pytest.mark.usefixtures("here")
ARRAYS = {
    "names": np.array(["cat", "", "caf\xe9 \U0001f408", "a\0b", "\udc80"], "U12"),
    "grid": np.array([[b"a", b"\xff\0b"], [b"", b"cd"]]),
    "one": np.array("alone"),
    "none": np.zeros((2, 0), "U3"),
    "many": np.array([[f"word {row} {column}" for column in range(300)] for row in range(2)]),
}


@pytest.mark.parametrize("suffix", ["safetensors", "pt", "orbax"])
def test_it_comes_back_bit_for_bit(suffix):
    ckport.save({"w": floats(2), "labels": [ARRAYS]}, "in.pkl")
    ckport.convert("in.pkl", f"out.{suffix}", strict=True)
    (found,) = ckport.load(f"out.{suffix}")["labels"]
    assert {key: bits(array) for key, array in found.items()} == {key: bits(array) for key, array in ARRAYS.items()}


def test_it_may_be_all_there_is():
    ckport.save(ARRAYS["names"], "out.safetensors")
    assert bits(ckport.load("out.safetensors")) == bits(ARRAYS["names"])


def test_formats_that_hold_lists_give_one_to_their_own_loaders():
    tree = {"w": floats(2), "classes": np.array(["cat", "dog"])}
    ckport.save(tree, "out.pt")
    assert torch.load("out.pt")["classes"] == ["cat", "dog"]
    assert "Arrays of strings became lists" in ckport.save(tree, "out.msgpack").losses[0]
    with open("out.msgpack", "rb") as file:
        assert flax.serialization.msgpack_restore(file.read())["classes"] == {"0": "cat", "1": "dog"}


def test_without_a_place_for_its_strings_it_is_refused():
    with pytest.raises(ckport.Error, match="'classes' is str96"):
        ckport.save({"classes": np.array(["cat"])}, "out.safetensors", format="record=false")


def with_strings_entry(change):
    ckport.save({"w": floats(2), "classes": np.array(["cat", "dog"])}, "out.safetensors")
    with safetensors.safe_open("out.safetensors", "np") as file:
        record = json.loads(file.metadata()["ckport"])
    assert record["version"] == 1
    change(record)
    safetensors.numpy.save_file({"w": floats(2)}, "changed.safetensors", {"ckport": json.dumps(record)})
    return ckport.load("changed.safetensors")


def test_a_reader_that_ignores_the_entry_gets_a_list():
    assert with_strings_entry(lambda record: record.pop("strings"))["classes"] == ["cat", "dog"]


@pytest.mark.parametrize(
    "entry",
    [
        [["classes"], "str32", [2]],
        [["classes"], "bytes96", [2]],
        [["classes"], "str96", [3]],
        [["w"], "str96", []],
        [["no", "such"], "str96", [2]],
    ],
    ids=str,
)
def test_lists_that_do_not_fit_their_array_stay_lists(entry):
    assert with_strings_entry(lambda record: record.update(strings=[entry]))["classes"] == ["cat", "dog"]


@pytest.mark.parametrize("strings", [3, [[[[]], "str96", [2]]], [[["classes"], "str99999999968", [2]]]], ids=str)
def test_a_malformed_entry_is_a_misfit(strings):
    with pytest.warns(ckport.Note, match="was ignored"):
        assert list(with_strings_entry(lambda record: record.update(strings=strings))) == ["w"]

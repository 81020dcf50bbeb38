"""Metadata holds typed values, and they survive a format that has no place for them."""

import json

import numpy as np
import pytest
import safetensors

import ckport
from ckport import Checkpoint, Error, Holds, Kind, Metadata, Node, Tensor
from support import bits, floats, registry_with

PROPERTIES = {
    "general.name": "é",
    "plain": [None, True, 1, 1.0, 1 << 70, float("inf"), 1j, b"\xff"],
    "nested": {"shape": (2, ()), 7: {}},
}


def having(properties, tree=None):
    return Checkpoint.from_tree(tree or {"w": floats(2)}, metadata=Metadata(properties=properties))


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "pt", "pkl", "orbax"])
def test_they_keep_their_types_there_and_back(here, suffix):
    scores = np.float32([0.5, np.nan])
    ckport.save(having({**PROPERTIES, "scores": Tensor.from_array(scores)}), "a.safetensors")
    ckport.convert("a.safetensors", f"b.{suffix}", strict=True)
    ckport.convert(f"b.{suffix}", "c.safetensors", strict=True)
    found = dict(ckport.open("c.safetensors").metadata.properties)
    assert bits(found.pop("scores").numpy()) == bits(scores) and repr(found) == repr(PROPERTIES)


def test_the_record_stays_at_version_1_with_optional_keys(here):
    kind = Kind("dict", "lab.Box", extra=("a", (1, None)))
    ckport.save(having(PROPERTIES, {"box": Node(kind, {"w": floats(2)})}), "a.safetensors")
    with safetensors.safe_open("a.safetensors", "np") as file:
        record = json.loads(file.metadata()["ckport"])
    assert record["version"] == 1 and record.keys() == {"version", "tree", "kinds", "sep", "properties", "extras"}
    assert all(type(extra) is str for *_, extra in record["kinds"])  # as the first release demands
    assert ckport.open("a.safetensors").kinds["box",] == kind


def test_leaving_them_out_is_a_loss(here):
    (loss,) = ckport.save(having({"rope": 1e4}), "a.msgpack").losses
    assert "properties rope were left out" in loss


def test_what_cannot_be_recorded_is_refused(here):
    with pytest.raises(Error, match=r"cannot write a\.npz: its metadata holds"):
        ckport.save(having({"x": [object()]}), "a.npz")


def test_a_format_that_holds_them_gets_them_back_from_one_that_does_not(here):
    class Notebook(ckport.Format):
        holds = Holds(properties=True)

        def read(self, source):
            return Checkpoint({}, metadata=Metadata(properties=json.loads(source.read())))

        def write(self, ckpt, target):
            with target.create() as out:
                out.write(json.dumps(ckpt.metadata.properties).encode())

    registry = registry_with(lambda it: it.add_format("notebook", Notebook, suffixes=[".notebook"]))
    with open("a.notebook", "w") as file:
        file.write(text := '{"layers": 2, "eps": 1e-05, "tokens": ["a", "b"]}')
    ckport.convert("a.notebook", "b.npz", strict=True, registry=registry)
    ckport.convert("b.npz", "c.notebook", strict=True, registry=registry)
    assert ckport.Location("c.notebook").read().decode() == text

import argparse
import collections
import fractions
import os
import pickle
import pickletools

import ml_dtypes
import numpy as np
import pytest

import ckport
from ckport import Error, Opaque
from support import bits, floats

ARRAYS = {
    "large": floats(200, 200),
    "fortran": np.asfortranarray(floats(3, 4)),
    "permuted": floats(2, 3, 4).transpose(1, 2, 0),
    "bfloat16": floats(3).astype(ml_dtypes.bfloat16),
    "scalar": np.float16(2),
    "none": floats(0, 2),
    "text": np.array(["a", "bé"]),
    "days": np.array(["2020-01-01"], "M8[D]"),
}
VALUES = [None, True, -1, 1 << 80, 0.5, 1j, "é" * 300, "\udc80", b"", b"\xff" * 300, {1, 2}, ((), [], {})]


class Slotted:
    __slots__ = ("w",)


class Attributes(dict):
    pass


def opened(tmp_path, tree, protocol=4):
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(tree, protocol))
    return ckport.load(tmp_path / "in.pkl")


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_reads_as_pickle_does(tmp_path, protocol):
    found = opened(tmp_path, {"arrays": ARRAYS, "values": VALUES, "big": floats(3).astype(">f4")}, protocol)
    assert {key: bits(array) for key, array in found["arrays"].items()} == {k: bits(a) for k, a in ARRAYS.items()}
    assert (found["values"], bits(found["big"])) == (VALUES, bits(floats(3)))


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_pickle_loads_each_protocol_that_is_written(tmp_path, protocol):
    tree = {"arrays": ARRAYS, "values": VALUES, "tie": ARRAYS["large"], "set": {np.int64(3)}}
    ckport.save(tree, tmp_path / "out.pkl", format=f"pickle protocol={protocol}")
    content = (tmp_path / "out.pkl").read_bytes()
    found = pickle.loads(content)
    assert {key: bits(array) for key, array in found["arrays"].items()} == {k: bits(a) for k, a in ARRAYS.items()}
    assert (found["values"], found["set"]) == (VALUES, {3})
    assert found["tie"] is found["arrays"]["large"] and found["tie"].flags.writeable
    assert max(opcode.proto for opcode, _, _ in pickletools.genops(content)) <= protocol
    assert b"numpy._core" not in content  # NumPy 1 has no such module


def test_foreign_objects_keep_their_fields(tmp_path):
    slotted, both = Slotted(), Attributes(a=1)
    slotted.w, both.extra = 2, 3
    point = os.terminal_size((4, 5))
    tree = [argparse.Namespace(lr=1), slotted, both, point, fractions.Fraction(1, 3), collections.deque([6]), len]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(__import__("sys").modules, __name__, argparse.Namespace(Slotted=Slotted, Attributes=Attributes))
        found = opened(tmp_path, tree)
    assert found[:3] == [{"lr": 1}, {"w": 2}, {"a": 1, "__dict__": {"extra": 3}}]
    assert found[3:] == [((4, 5), {}), (1, 3), [6], Opaque("builtins.len")]


def test_arrays_of_objects_and_structures_open_as_trees(tmp_path):
    table = np.array([(1, [2.0, 3.0]), (4, [5.0, 6.0])], [("id", ">i2"), ("xy", "f4", 2)])
    found = opened(tmp_path, {"table": table, "ragged": np.array([[1], None], object), np.int64(3): 0})
    assert {key: array.tolist() for key, array in found["table"].items()} == {"id": [1, 4], "xy": [[2, 3], [5, 6]]}
    assert (found["ragged"], found[3]) == ([[1], None], 0)


def test_registered_classes_come_back_and_others_are_reported(tmp_path):
    import optax
    from flax.core import FrozenDict

    history = collections.defaultdict(list, a=[1])
    known = [FrozenDict(w=1), optax.ScaleByAdamState(1, 2, 3), collections.Counter("aa"), history, np.dtype("f2")]
    (tmp_path / "in.pkl").write_bytes(pickle.dumps([*known, argparse.Namespace(lr=1)]))
    report = ckport.convert(tmp_path / "in.pkl", tmp_path / "out.pkl")
    *found, foreign = pickle.loads((tmp_path / "out.pkl").read_bytes())
    assert (found, list(map(type, found)), found[3].default_factory) == (known, list(map(type, known)), list)
    assert foreign == {"lr": 1}
    assert ["argparse.Namespace" in loss for loss in report.losses] == [True]


def test_a_second_pickle_in_the_file_is_not_passed_over_in_silence(tmp_path):
    (tmp_path / "in.pkl").write_bytes(pickle.dumps({"a": 1}) + pickle.dumps({"b": 2}))
    with pytest.raises(Error, match="after the end of the first pickle"):
        ckport.convert(tmp_path / "in.pkl", tmp_path / "out.pt", strict=True)


def test_jax_arrays_open(tmp_path):
    import jax

    found = opened(tmp_path, {"w": jax.numpy.asarray(floats(2)), "key": jax.random.key(1)})
    assert (bits(found["w"]), found["key"].tolist()) == (bits(floats(2)), [0, 1])

import zipfile

import numpy as np
import pytest

import ckport
from support import bits, floats


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_what_numpy_saves_opens(tmp_path, save):
    arrays = {
        "zeros": np.zeros(1 << 18),
        "noise": floats(400, 400).T,
        "name": np.array("é"),
        "wide": np.zeros((1,) * 32),
    }
    save(tmp_path / "in.npz", **arrays)
    assert {k: bits(a) for k, a in ckport.load(tmp_path / "in.npz").items()} == {k: bits(a) for k, a in arrays.items()}


def test_a_name_that_is_also_a_parent_stays_whole(tmp_path):
    np.savez(tmp_path / "in.npz", **{"conv/bias": 1, "conv/bias/Adam": 2})
    assert list(ckport.open(tmp_path / "in.npz")) == [("conv", "bias"), ("conv/bias/Adam",)]
    ckport.convert(tmp_path / "in.npz", tmp_path / "out.npz")
    assert dict(np.load(tmp_path / "out.npz")) == {"conv/bias": 1, "conv/bias/Adam": 2}


def test_a_dict_saved_as_npy_opens_as_its_tree(tmp_path):
    np.save(tmp_path / "in.npy", {"conv1": [floats(2), floats(3)]})
    assert bits(ckport.load(tmp_path / "in.npy")["conv1"][1]) == bits(floats(3))


def test_the_record_is_no_member_and_the_checksums_are_right(tmp_path):
    ckport.save({"w": [floats(300, 300)], "step": 3}, tmp_path / "out.npz")
    with zipfile.ZipFile(tmp_path / "out.npz") as archive:
        assert (archive.namelist(), archive.testzip()) == (["w/0.npy"], None)
    assert ckport.load(tmp_path / "out.npz")["step"] == 3


def test_more_members_than_a_plain_zip_can_count(tmp_path):
    empty = ckport.Data.of(b"")
    ckport.save({str(n): ckport.Tensor("int8", [0], empty) for n in range(66_000)}, tmp_path / "out.npz")
    assert len(np.load(tmp_path / "out.npz").files) == 66_000


def test_npy_holds_one_tensor(tmp_path):
    ckport.save(floats(2, 3), tmp_path / "out.npy")
    assert bits(np.load(tmp_path / "out.npy")) == bits(floats(2, 3))
    with pytest.raises(ckport.Error, match="subtree"):
        ckport.save({"w": floats(1)}, tmp_path / "other.npy")

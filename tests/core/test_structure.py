"""What a format has no word for is recorded, reported or refused."""

import json
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import ckport
from ckport import Checkpoint, Error
from ckport.testing import assert_same
from support import ROOT, floats

TIED = floats(3000)
TREE = {
    "layers": [OrderedDict(w=TIED), (), {7: floats(2), "w": TIED}],
    "values": [None, True, 1 << 70, float("-inf"), 1j, "é", b"\xff"],
}


def resave(file, change):
    """Edit a file with its own library, keeping its metadata, as scripts do."""
    with safetensors.safe_open(file, "np") as opened:
        tensors, metadata = {key: opened.get_tensor(key) for key in opened.keys()}, opened.metadata()  # noqa: SIM118
    change(tensors, metadata)
    safetensors.numpy.save_file(tensors, file, metadata)


@pytest.fixture
def file(tmp_path):
    ckport.save(TREE, tmp_path / "tree.safetensors")
    return tmp_path / "tree.safetensors"


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "orbax", "pt", "pkl"])
def test_a_version_1_record_keeps_opening(suffix):
    with ckport.open(ROOT / f"tests/stored/record-1.{suffix}") as found:
        assert_same(found, Checkpoint.from_tree(TREE))
        assert (found.metadata.step, found.metadata.attributes) == (3, {"note": "kept"})


def test_there_and_back_gives_the_same_bytes(tmp_path):
    ckport.save(TREE, tmp_path / "a.pt")
    ckport.convert(tmp_path / "a.pt", tmp_path / "b.safetensors", strict=True)
    ckport.convert(tmp_path / "b.safetensors", tmp_path / "c.pt", strict=True)
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "c.pt").read_bytes()


def test_flat_tensors_need_no_record(tmp_path):
    ckport.save({"a.w": floats(2)}, tmp_path / "ours.safetensors")
    assert (tmp_path / "ours.safetensors").read_bytes() == safetensors.numpy.save({"a.w": floats(2)})


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda tensors, _: tensors.pop("layers.2.7"), "lost entries"),
        (lambda tensors, _: tensors.update(extra=floats(1)), "gained entries"),
        (lambda tensors, _: tensors.update({"layers.2.w": TIED + 1}), "tied differ"),
        (lambda _, metadata: metadata.update(ckport="{"), "malformed"),
        (lambda _, metadata: metadata.update(ckport=json.dumps({"version": 2})), "upgrade ckport"),
    ],
)
def test_a_record_that_no_longer_fits_is_ignored_with_a_note(file, change, why):
    resave(file, change)
    with pytest.warns(ckport.Note, match=why):
        assert ckport.load(file).keys() == safetensors.numpy.load_file(file).keys()


def test_one_edited_element_of_a_tied_copy_is_never_lost(file):
    def edit(tensors, _):
        tensors["layers.2.w"][1200] = 9  # between the samples that opening compares

    resave(file, edit)
    with pytest.raises(Error, match="record=false"):
        ckport.load(file)
    assert ckport.load(file, format="record=false")["layers.2.w"][1200] == 9


def test_ties_once_loads_as_save_model_does(tmp_path):
    import safetensors.torch
    import torch

    model = torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2, bias=False), "embed": torch.nn.Embedding(2, 2)})
    model.head.weight = model.embed.weight
    torch.save(model.state_dict(), tmp_path / "in.pt")
    ckport.convert(tmp_path / "in.pt", tmp_path / "once.safetensors", dst_format="safetensors ties=once")
    ckport.convert(tmp_path / "once.safetensors", tmp_path / "full.safetensors")
    safetensors.torch.save_model(model, tmp_path / "theirs.safetensors")
    ours, theirs = (safetensors.torch.load_file(tmp_path / f"{name}.safetensors") for name in ("once", "theirs"))
    assert ours.keys() == theirs.keys() == {"embed.weight"}
    assert not any(model.load_state_dict(safetensors.torch.load_file(tmp_path / "full.safetensors")))


def test_a_loss_is_reported_and_strict_refuses_it(file, tmp_path):
    with pytest.raises(Error, match="Ties became copies"):
        ckport.convert(file, tmp_path / "out.msgpack", strict=True)
    losses = " ".join(ckport.convert(file, tmp_path / "out.msgpack").losses)
    assert all(word in losses for word in ("Ties", "types", "Integer keys", "'values/2'"))


def test_names_that_clash_are_refused_until_sep_parts_them(tmp_path):
    tree = {"a.b": floats(1), "a": {"b": floats(2)}}
    with pytest.raises(Error, match=r"'a\.b' and 'a/b' would both be named 'a\.b'.*sep="):
        ckport.save(tree, tmp_path / "out.safetensors")
    ckport.save(tree, tmp_path / "out.safetensors", format="safetensors sep=:")
    assert safetensors.numpy.load_file(tmp_path / "out.safetensors").keys() == {"a.b", "a:b"}


def test_a_dtype_that_the_format_lacks_is_refused_by_name(tmp_path):
    with pytest.raises(Error, match=r"out\.npz: 'e/w' is bfloat16, which npz cannot record \(1 more tensors too\)"):
        ckport.save({"e": {key: np.zeros(1, ml_dtypes.bfloat16) for key in "wx"}}, tmp_path / "out.npz")
    assert not list(tmp_path.iterdir())


def test_no_cast_is_advised_for_a_date(tmp_path):
    np.savez(source := tmp_path / "in.npz", w=floats(2), day=np.array(["2020-01-01"], "datetime64[D]"))
    with pytest.raises(Error, match=r"cannot record\. Drop it first"):
        ckport.convert(source, tmp_path / "out.safetensors")
    ckport.convert(source, tmp_path / "out.safetensors", transforms=["drop day"])
    assert list(safetensors.numpy.load_file(tmp_path / "out.safetensors")) == ["w"]

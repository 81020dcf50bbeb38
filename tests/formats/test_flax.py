import json
import shutil

import flax.serialization
import numpy as np
import pytest

import ckport
from ckport_plugins.formats import msgpack
from support import bits, floats, snapshot

TREE = {"a": {"big": floats(100, 3), "tiny": np.zeros((), "int8")}, "list": [floats(40_000), 1j, {}], "step": 3}


def test_the_bytes_are_flaxs_own(tmp_path):
    ckport.save(TREE, tmp_path / "out.msgpack")
    assert (tmp_path / "out.msgpack").read_bytes() == flax.serialization.to_bytes(TREE)


def test_large_arrays_are_chunked_as_flax_does(tmp_path, monkeypatch):
    monkeypatch.setattr(msgpack, "_LARGEST_ARRAY", 512)
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 512)
    test_the_bytes_are_flaxs_own(tmp_path)


@pytest.fixture
def run(case):
    """A save on several hosts."""
    return case("ranks/flax-gda") / "run"


@pytest.mark.parametrize("part", ["checkpoint_7", "checkpoint_7_gda", "checkpoint_7_gda/params/Dense_0/kernel/1.0"])
def test_any_part_of_a_save_on_several_hosts_opens_the_whole(run, part):
    kernel = ckport.load(run / part)["params"]["Dense_0"]["kernel"]
    assert kernel.shape == (9, 5) and bits(kernel) == bits(ckport.load(run)["params"]["Dense_0"]["kernel"])


def test_a_root_that_is_one_global_array(run):
    kernel = ckport.load(run)["params"]["Dense_0"]["kernel"]
    shutil.copytree(run / "checkpoint_7_gda/params/Dense_0/kernel", run / "root_gda")
    (run / "root").write_bytes(flax.serialization.to_bytes("//GDAPlaceholder:"))
    assert bits(ckport.load(run / "root", format="flax")) == bits(kernel)


def test_what_a_global_array_lacks_is_named(run):
    (run / "checkpoint_7_gda/params/Dense_0/kernel/1.0").unlink()
    with pytest.raises(ckport.Damaged, match=r"kernel/1\.0 is missing"):
        ckport.load(run)
    shutil.rmtree(run / "checkpoint_7_gda")
    with pytest.raises(ckport.Error, match=r"looks for them in .*checkpoint_7_gda"):
        ckport.convert(run, run / "out.npz")


def test_a_placeholder_cannot_lead_outside(run):
    (run / "checkpoint_8_gda").mkdir()
    tree = {"w": "//GDAPlaceholder:../checkpoint_7_gda/params/Dense_0/kernel"}
    (run / "checkpoint_8").write_bytes(flax.serialization.to_bytes(tree))
    with pytest.raises(ckport.Error, match="outside"):
        ckport.load(run / "checkpoint_8")


@pytest.mark.parametrize(("options", "step"), [("step=7", "checkpoint_7"), ("step=8 keep=1", "checkpoint_8")])
def test_global_arrays_go_with_their_step(run, options, step):
    (run / "checkpoint_7_gda/notes.txt").write_text("mine")
    ckport.convert(run, run, dst_format=f"flax {options}", overwrite=True)
    assert snapshot(run).keys() == {step, "checkpoint_7_gda/notes.txt"}
    assert flax.serialization.msgpack_restore((run / step).read_bytes())["params"]["Dense_1"]["kernel"].shape == (5, 7)


@pytest.mark.parametrize("name", ["flax_model.msgpack.index.json", "flax_model-00002-of-00002.msgpack"])
def test_transformers_shards_open_as_one_tree(tmp_path, name):
    files = {f"encoder/{key}": f"flax_model-0000{number}-of-00002.msgpack" for number, key in enumerate("ab", 1)}
    for key, file in files.items():
        (tmp_path / file).write_bytes(flax.serialization.to_bytes({"encoder": {key[-1]: floats(3)}}))
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": files}))
    ckport.convert(tmp_path / name, tmp_path / "out.npz", strict=True)
    assert list(np.load(tmp_path / "out.npz")) == list(files)
    (tmp_path / files["encoder/a"]).unlink()
    with pytest.raises(ckport.Damaged, match="00001-of-00002"):
        ckport.open(tmp_path / name)

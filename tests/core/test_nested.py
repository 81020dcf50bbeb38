"""Checkpoints that a file holds as bytes."""

import bz2
import gzip
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ckport
from ckport._io import compression
from support import bits, floats, registry_with

pytestmark = pytest.mark.usefixtures("here")


class Asking(ckport.Format):
    def read(self, source, *, nested: bool = False):
        return ckport.Checkpoint({("nested",): nested})


class Refining(ckport.Format):
    def read(self, source, base):
        return base


@pytest.mark.parametrize("name", ["", "asking", "refining"])
@pytest.mark.parametrize("nested", [False, True])
def test_the_option_reaches_a_format_that_declares_it(name, nested):
    def register(registry):
        registry.add_format("asking", Asking, magic=b"ASK")
        registry.add_format("refining", Refining, refines="asking")

    Path("file").write_bytes(b"ASK")
    assert ckport.load("file", format=f"{name} nested={nested}", registry=registry_with(register)) == {"nested": nested}


WEIGHTS = floats(30, 20)


def holding(tree, name="outer.pkl"):
    Path(name).write_bytes(pickle.dumps(tree))
    return name


def as_bytes(tree, suffix):
    ckport.save(tree, f"inner{suffix}", overwrite=True)
    return Path(f"inner{suffix}").read_bytes()


@pytest.mark.parametrize("outer", [".pkl", ".pt", ".msgpack"])
@pytest.mark.parametrize("inner", [".pkl", ".pkl.gz", ".pt", ".msgpack", ".npz", ".safetensors"])
def test_any_format_opens_in_place(outer, inner):
    value = as_bytes({"w": WEIGHTS}, inner)
    ckport.save({"first": 1, "worker": value, "last": b"plain"}, f"outer{outer}")
    tree = ckport.load(f"outer{outer}", format="nested=true")
    assert list(tree) == list(ckport.load(f"outer{outer}")) and tree["last"] == b"plain"
    assert bits(tree["worker"]["w"]) == bits(WEIGHTS)
    assert ckport.load(f"outer{outer}")["worker"] == value


def test_bytes_in_bytes_keep_their_containers():
    inner = pickle.dumps({"state": (pickle.dumps([WEIGHTS, 3]), None)})
    ckport.convert(holding([inner]), "out.pkl", src_format="pickle nested=true", strict=True)
    (tree,) = pickle.loads(Path("out.pkl").read_bytes())
    (weights, three), nothing = tree["state"]
    assert type(tree["state"]) is tuple and (bits(weights), three, nothing) == (bits(WEIGHTS), 3, None)


def test_an_archive_in_bytes_and_bytes_in_an_archive():
    with zipfile.ZipFile(inner := io.BytesIO(), "w") as archive:
        archive.writestr("model/a.pkl", pickle.dumps({"b": pickle.dumps(WEIGHTS)}))
        archive.writestr("notes.txt", "hello")
    with zipfile.ZipFile("outer.zip", "w") as archive:
        archive.write(holding({"a": inner.getvalue()}))
    report = ckport.convert("outer.zip", "out.npz", src_format="nested=true")
    assert bits(np.load("out.npz")["a/b"]) == bits(WEIGHTS)
    assert report.losses == ("In the bytes at 'a': Other members of the value were left out: notes.txt.",)


def test_each_step_of_a_run_is_opened_alike():
    os.mkdir("run")
    for step in (1, 3):
        holding({"worker": pickle.dumps({"w": np.full(4, step, "f4")})}, f"run/step_{step}.pkl")
    assert ckport.load("run", format="nested=true", transforms=["average last=2"])["worker"]["w"][0] == 2


def test_the_options_reach_the_inner_format():
    np.savez(inner := io.BytesIO(), w=np.zeros(4, "V2"))
    with zipfile.ZipFile("outer.npz", "w") as archive:
        archive.writestr("inner.npy", inner.getvalue())
    assert ckport.open("outer.npz", format="npz nested=true void=bfloat16")["inner", "w"].dtype == "bfloat16"


@pytest.mark.parametrize(
    "value", [pickle.dumps({"rate": 0.1, "f": print}), b"the cat sat on the mat", bytes(range(256))]
)
def test_what_holds_no_tensor_stays_bytes(value):
    assert ckport.load(holding({"extra": value}), format="nested=true") == {"extra": value}


def test_a_damaged_one_stays_bytes_and_is_a_loss():
    holding({"w": floats(9000), "worker": pickle.dumps({"w": WEIGHTS})[:-500]})
    report = ckport.convert("outer.pkl", "out.npz", src_format="nested=true")
    assert "'worker' stay bytes, since they do not open" in report.notes[0]
    assert "may hold weights" in report.losses[0] and "nested" not in report.losses[0]


def test_without_the_option_every_message_names_it(cli):
    value = as_bytes({"w": WEIGHTS}, ".pt")
    advice = "The bytes at 'worker' (torch) are a checkpoint. --from nested=true opens it."
    status, out, err = cli("inspect", holding({"worker": value}))
    assert status == 0 and "worker  <torch checkpoint as bytes>" in out and advice in err
    assert json.loads(cli("inspect", "outer.pkl", "--json").out)["nested"] == [{"path": ["worker"], "format": "torch"}]
    status, _, err = cli("convert", "outer.pkl", "out.npz")
    assert status == 2 and advice in err
    status, _, err = cli("convert", holding({"worker": value, "w": floats(9000)}), "out.npz")
    assert status == 0 and advice in err
    ckport.save({"worker": {"w": WEIGHTS}, "w": floats(9000)}, "template.npz")
    for words in (["-t", "subtree worker/w"], ["--like", "template.npz"]):
        status, _, err = cli("convert", "outer.pkl", "other.npz", *words)
        assert status == 2 and advice in err
    assert cli("inspect", "outer.pkl", "--from", "nested=true").err == ""


def test_the_limits_hold_across_the_levels(monkeypatch):
    deep = wide = pickle.dumps(floats(2))
    for _ in range(120):
        deep = pickle.dumps(deep)
    for _ in range(30):
        wide = pickle.dumps([wide] * 4)
    swollen = [gzip.compress(pickle.dumps(bytes(60_000 + n))) for n in range(4)]
    monkeypatch.setenv("CKPORT_MAX_LEAVES", "5000")
    monkeypatch.setenv("CKPORT_MAX_HEADER", "100000")
    for value, variable in ((deep, "DEPTH"), (wide, "LEAVES"), (swollen, "HEADER")):
        with pytest.raises(ckport.Error, match=f"CKPORT_MAX_{variable}"):
            ckport.open(holding({"value": value}), format="nested=true")


def test_compressed_values_share_one_limit_on_inflation(monkeypatch):
    monkeypatch.setattr(compression, "_GRACE", 1 << 20)
    holding([bz2.compress(bytes(600_000 + n)) for n in range(4)])
    with pytest.raises(ckport.Error, match="CKPORT_MAX_INFLATION"):
        ckport.open("outer.pkl", format="nested=true")


def test_recipes_pickle():
    ckpt = ckport.open(holding({"worker": as_bytes({"w": WEIGHTS}, ".pt")}), format="nested=true")
    assert bits(pickle.loads(pickle.dumps(ckpt))["worker", "w"].numpy()) == bits(WEIGHTS)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_value_over_the_limit_opens_from_where_it_lies(monkeypatch, protocol):
    weights = floats(300, 200)
    inner = pickle.dumps({"again": pickle.dumps({"kernel": weights})})
    Path("outer.pkl").write_bytes(pickle.dumps({"worker": inner}, protocol))
    monkeypatch.setenv("CKPORT_MAX_HEADER", "100000")
    with pytest.raises(ckport.Error, match="nested=true"):
        ckport.open("outer.pkl")
    assert bits(ckport.load("outer.pkl", format="nested=true")["worker"]["again"]["kernel"]) == bits(weights)
    with pytest.raises(ckport.Error, match=r"no checkpoint.*CKPORT_MAX_HEADER"):
        ckport.open(holding({"image": bytes(200_000)}), format="nested=true")
    with pytest.raises(ckport.Damaged, match="in the bytes at 'worker'"):
        ckport.open(holding({"worker": inner[:-1000]}), format="nested=true")

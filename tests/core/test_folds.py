"""Large containers of plain values are held folded, and nobody can tell but by what they cost."""

import gzip
import json
import pickle
from argparse import Namespace
from collections import OrderedDict, namedtuple
from unittest import mock

import flax.serialization
import msgpack
import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckport
from ckport import Checkpoint, Error, Tensor
from ckport._engine.writing import lowering
from ckport._ir import flattening
from ckport.testing import assert_same
from support import floats

Pair = namedtuple("Pair", "a b")
WEIGHT = Tensor.from_array(floats(2))
KEYS = st.sampled_from(["a", "b", "ab", "a/b", 1, 2])
VALUES = st.sampled_from([None, True, 1, -1 << 70, 1.0, -0.0, float("inf"), 1j, "a", 'é"', b"\0"])


def trees(leaves):
    def containers(children):
        lists, dicts = st.lists(children, max_size=3), st.dictionaries(KEYS, children, max_size=3)
        return lists | lists.map(tuple) | dicts | dicts.map(OrderedDict) | st.builds(Pair, children, children)

    return st.recursive(leaves, containers, max_leaves=12)


TREES = trees(VALUES | VALUES | st.just(WEIGHT))


def folded(tree):
    with mock.patch.object(flattening, "WIDE", 1):
        return Checkpoint.from_tree(tree)


def outcome(change, ckpt):
    try:
        result = change(ckpt)
    except Error as error:
        return error.cause
    return result if type(result) is list else (repr(list(result.items())), dict(result.kinds), len(result))


def test_the_property_tests_do_fold():
    assert list(folded({"w": WEIGHT, "log": [{"a": 1}, ()]}).folded()[0]) == [("w",), ("log",)]


@given(TREES, st.data())
@settings(max_examples=300)
def test_every_method_gives_what_it_gives_without_folds(tree, data):
    ours, plain = folded(tree), Checkpoint.from_tree(tree)
    assert list(ours.values()) == list(plain.values()) and repr(ours.to_tree()) == repr(plain.to_tree())
    assert_same(Checkpoint.from_tree(ours.to_nodes()), plain)
    assert_same(pickle.loads(pickle.dumps(ours)), plain)
    leaf = data.draw(st.sampled_from(list(plain)))
    path = leaf[: data.draw(st.integers(0, len(leaf)))] + data.draw(st.sampled_from([(), (0,), ("a",), (-1,)]))
    pattern = data.draw(st.sampled_from([ckport.path_text(path), "**/a", "*/1", "**/*b", "a/*/0", "nothing"]))
    for change in (
        lambda ckpt: ckpt,
        lambda ckpt: [path in ckpt, ckpt.get(path, ...), ckpt.kinds.get(path), ckpt.children(path)],
        lambda ckpt: ckpt.subtree(ckport.path_text(path)),
        lambda ckpt: ckpt.match(pattern),
        lambda ckpt: ckpt.select(pattern),
        lambda ckpt: ckpt.drop(pattern, optional=True),
        lambda ckpt: ckpt.graft(path, ckpt),
        lambda ckpt: ckpt.replace({key: value for key, value in ckpt.items() if key != leaf}),
        lambda ckpt: ckpt.map_paths(lambda old: ("new", *old)),
        lambda ckpt: ckpt.map_tensors(lambda tensor: tensor, [leaf]),
    ):
        assert outcome(change, ours) == outcome(change, plain)


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "pt", "pkl", "msgpack"])
@given(log=trees(VALUES | st.just(1 << 3000)))
@settings(max_examples=40)
def test_a_fold_is_written_as_its_leaves_would_be(tmp_path_factory, suffix, log):
    tree, directory = {"w": WEIGHT, "code": len, "log": [log]}, tmp_path_factory.mktemp("folds")
    ckport.save(tree, directory / f"plain.{suffix}")
    with mock.patch.object(flattening, "WIDE", 1), mock.patch.object(lowering, "FEW_VALUES", 0):
        losses = " ".join(ckport.save(tree, directory / f"folded.{suffix}").losses)
        found, wanted = (ckport.open(directory / f"{name}.{suffix}") for name in ("folded", "plain"))
    with found, wanted:
        if suffix == "pt" and "Classes" in losses:  # the record has no kinds for what the file holds as a fold
            assert repr(list(found.items())) == repr(list(wanted.items()))
        else:
            assert_same(found, wanted)


@given(trees(VALUES), trees(VALUES), trees(VALUES))
@settings(max_examples=200)
def test_diff_finds_in_folds_what_it_finds_without(same, ours, theirs):
    a = [same, ours, [same, 1, ours]]
    for b in ([same, theirs, [same, 1.0]], {"0": same, "1": theirs, "2": {"0": same}}, [same, ours, []], a):
        assert repr(ckport.diff(folded(a), folded(b))) == repr(ckport.diff(a, b))


def test_a_fold_does_not_change_with_the_list_that_it_was_made_of():
    rows = [{"step": step} for step in range(1000)]
    ckpt = Checkpoint.from_tree(rows)
    rows[17]["step"] = ckpt.to_tree()[17]["step"] = ckpt.to_nodes()[17]["step"] = None
    assert ckpt[17, "step"] == 17


COUNT = 6000
HISTORIES = {
    "floats": [step / 7 for step in range(COUNT)],
    "mixed numbers": [(step - 99) ** (step % 4) if step % 5 else step / 7 for step in range(COUNT)],
    "twenty lists": {f"metric {n}": [step / 7 for step in range(COUNT // 20)] for n in range(20)},
    "short lists": [[step / 7] * 20 for step in range(COUNT // 20)],
    "dicts": [{"step": step, "loss": step / 7} for step in range(COUNT // 2)],
    "tuples": tuple((step, step / 7) for step in range(COUNT // 2)),
    "by step": {step: step / 7 for step in range(COUNT)},
}


@pytest.fixture
def small_limits(monkeypatch):
    """Thousands of values then are as millions are."""
    monkeypatch.setenv("CKPORT_MAX_LEAVES", "5000")
    monkeypatch.setattr(lowering, "FEW_VALUES", 2500)


@pytest.mark.parametrize("kind", HISTORIES)
def test_a_history_beyond_the_limit_on_leaves_converts_whole(tmp_path, small_limits, kind):
    history, source = HISTORIES[kind], tmp_path / "train.pt"
    torch.save({"model": {"w": torch.ones(4)}, "history": history}, source)
    for name in ("a.pkl", "b.safetensors", "c.npz", "d.pkl.gz", "e.pt"):
        assert ckport.convert(source, tmp_path / name, strict=True).verified
        source = tmp_path / name
    assert repr(torch.load(source, weights_only=True)["history"]) == repr(history)
    assert repr(pickle.loads((tmp_path / "a.pkl").read_bytes())["history"]) == repr(history)
    assert list(safetensors.numpy.load_file(tmp_path / "b.safetensors")) == ["model.w"]

    ckport.convert(source, tmp_path / "f.msgpack")
    restored = flax.serialization.msgpack_restore((tmp_path / "f.msgpack").read_bytes())
    assert restored["history"] == flax.serialization.to_state_dict(history)
    assert not ckport.diff(source, tmp_path / "f.msgpack")
    assert list(ckport.load(tmp_path / "f.msgpack", transforms=["drop history"])) == ["model"]
    assert ckport.load(source, transforms=["select history"]) == {"history": history}


def test_a_history_survives_a_transform_of_its_paths_and_a_foreign_class_beside_it(tmp_path, small_limits):
    history = HISTORIES["floats"]
    (tmp_path / "in.pkl").write_bytes(pickle.dumps({"w": floats(2), "args": Namespace(rate=1), "history": history}))
    for name in ("out.safetensors", "out.pkl", "out.pt"):
        ckport.convert(tmp_path / "in.pkl", tmp_path / name, transforms=["rename history log"])
        assert ckport.load(tmp_path / name)["log"] == history


def test_one_value_of_a_history_has_its_own_path(tmp_path, small_limits, cli):
    history = HISTORIES["floats"]
    np.save(tmp_path / "in.npy", {"history": history})
    with ckport.open(tmp_path / "in.npy") as ckpt:
        assert (ckpt["history", 17], len(ckpt)) == (17 / 7, COUNT)
    found = ckport.diff(tmp_path / "in.npy", {"history": [*history[:17], 0.5, *history[18:], 1]})
    assert [each.path for each in found.changed] == [("history", 17)]
    assert (found.added, found.identical) == ((("history", COUNT),), COUNT - 1)
    listed = json.loads(cli("inspect", tmp_path / "in.npy", "--json").out)["scalars"]
    assert listed[17] == {"path": ["history", 17], "value": 17 / 7}


@pytest.mark.parametrize(("name", "said"), [("out.safetensors", "no room for them: 'long'"), ("out.orbax", "'long'")])
def test_what_a_target_has_no_room_for_is_a_loss_and_no_refusal(tmp_path, small_limits, name, said):
    short = HISTORIES["floats"]
    report = ckport.save({"w": floats(2), "long": short * 7, "short": short}, tmp_path / name)
    assert said in " ".join(report.losses)
    found = ckport.load(tmp_path / name)
    assert (found["long"], found["short"]) == (ckport.Opaque("42,000 plain values"), short)


def test_two_million_floats_need_no_other_limits(tmp_path, cli):
    history = [step / 7 for step in range(2_000_000)]
    (source := tmp_path / "in.pkl").write_bytes(pickle.dumps({"model": {"w": floats(4)}, "history": history}, 2))
    assert ckport.convert(source, tmp_path / "out.npz", transforms=["subtree model"], strict=True).tensors == 1
    shown = cli("inspect", source).out
    assert "2,000,000 plain values" in shown and shown.count("\n") < 12
    assert ckport.load(source)["history"] == history


@pytest.mark.parametrize(
    ("limit", "content"),
    [
        ("LEAVES", gzip.compress(pickle.dumps([0.5] * 100_000))),
        ("LEAVES", gzip.compress(msgpack.packb({"a": [0.5] * 100_000}))),
        ("SHARING", pickle.dumps([[0] * 2000] * 2000)),
        ("DEPTH", b"\x80\x02](" + b"N" * 300 + b"]" * 150 + b"a" * 149 + b"e."),
    ],
    ids=["gzipped pickle", "gzipped msgpack", "shared rows", "deep"],
)
def test_a_small_file_cannot_stand_for_many_values(tmp_path, small_limits, limit, content):
    (tmp_path / "bomb").write_bytes(content)
    with pytest.raises(Error, match=f"CKPORT_MAX_{limit}"):
        ckport.open(tmp_path / "bomb")


@pytest.mark.parametrize(
    "change",
    [
        {"forms": [0, 0]},
        {"forms": [7]},
        {"forms": [None]},
        {"values": [1]},
        {"values": [[], 1]},
        {"values": [1, 2, 3]},
        {"shapes": [[1, 1 << 60, True]]},
        {"shapes": [[1, 1 << 60, False]]},
        {"shapes": [[0, ["a", "a"], True]]},
        {"shapes": [[1, ["a", "b"], True]]},
        {"shapes": None},
    ],
    ids=str,
)
def test_a_malformed_fold_in_a_record_is_a_misfit(tmp_path, change):
    def load(change):
        fold = {"opaque": "", "shapes": [[1, 2, True]], "forms": [0], "values": [1, 2]} | change
        kinds = [["dict", "", [], ""], ["list", "", [], ""]]
        record = {"version": 1, "tree": [0, "w", 0, "log", fold], "kinds": kinds, "sep": "."}
        safetensors.numpy.save_file({"w": floats(1)}, tmp_path / "in.safetensors", {"ckport": json.dumps(record)})
        return ckport.load(tmp_path / "in.safetensors")

    assert load({})["log"] == [1, 2]
    with pytest.warns(ckport.Note, match=r"record .* was ignored"):
        assert list(load(change)) == ["w"]

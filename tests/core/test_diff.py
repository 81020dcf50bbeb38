"""`diff` finds every difference and no other, and `inspect --stats` agrees with NumPy."""

import json
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import ckport
from ckport import Checkpoint, Data, Tensor
from support import floats


def only_change(a, b, **options):
    (change,) = ckport.diff({"w": a}, {"w": b}, **options).changed
    return change


def test_formats_containers_ties_and_the_type_of_a_key_do_not_count(tmp_path, cli):
    w = np.array([np.nan, -0.0, np.inf], np.float32)
    tree = {"layers": [{"w": w}, {"w": w}, ()], "step": 3, "loss": float("nan")}
    for name in ("a.safetensors", "b.msgpack"):
        ckport.save(tree, tmp_path / name)
    assert cli("diff", tmp_path / "a.safetensors", tmp_path / "b.msgpack")[:2] == (0, "Equal: 5 identical\n")


def test_the_command_lists_each_kind_of_difference(tmp_path, cli):
    w = np.array([1, 2, 4, 8], np.float32)
    save_file({"gone": floats(2), "old": floats(3), "w": w, "s": floats(2, 3), "k": w}, tmp_path / "a")
    save_file({"fresh": floats(5), "new": floats(3), "w": w + (w > 3), "s": floats(3, 2), "k": w}, tmp_path / "b")
    status, out, _ = cli("diff", tmp_path / "a", tmp_path / "b")
    assert status == 1
    assert [" ".join(line.split()) for line in out.splitlines()] == [
        "removed gone",
        "added fresh",
        "renamed old -> new: same bits under another name",
        "changed s float32[2, 3] -> float32[3, 2]",
        "changed w float32[4], 2 of 4 differ, max abs error 1, max rel error 0.2",
        "Different: 1 removed, 1 added, 1 renamed, 2 changed, 1 identical",
    ]
    found = json.loads(cli("diff", tmp_path / "a", tmp_path / "b", "--json").out)
    assert (found["equal"], found["renamed"]) == (False, [{"from": ["old"], "to": ["new"]}])
    assert [found["changed"][1][key] for key in ("path", "differing", "max_abs", "max_rel")] == [["w"], 2, 1, 0.2]


@pytest.mark.parametrize(
    "a, b",
    [(1, 2), (1, 1.0), (True, 1), (0.0, -0.0), ("a", b"a"), (None, {}), (3, np.int64(3)), (2**2000, 2**2000 + 1)],
    ids=lambda value: repr(value)[:12],
)
def test_plain_values_count(a, b):
    assert only_change(a, b).path == ("w",)


def test_empty_nodes_count_but_an_empty_root_is_no_path():
    assert ckport.diff({"a": 1, "e": ()}, {"a": 1}).removed == (("e",),)
    assert ckport.diff({}, {"a": 1}) == ckport.Diff(added=(("a",),))


def test_an_integer_key_and_its_text_side_by_side_are_both_compared():
    assert [change.path for change in ckport.diff({0: 1, "0": 2}, {0: 5, "0": 2}).changed] == [(0,)]
    assert ckport.diff({0: 1}, {0: 1, "0": 1}).added == (("0",),)


def test_bits_are_compared_unless_there_is_a_tolerance():
    a, b = np.array([0.0, np.nan, np.inf]), np.array([-0.0, -np.nan, np.inf])
    assert (only_change(a, b).differing, only_change(a, b).max_abs) == (2, 0)
    assert not ckport.diff(a, b, atol=0)


@pytest.mark.parametrize("a, b", [(np.nan, 1.0), (1.0, np.nan), (1.0, np.inf), (np.inf, -np.inf)])
def test_no_tolerance_excuses_a_nan_or_an_infinity(a, b):
    assert only_change(np.array([a]), np.array([b]), atol=1e30, rtol=1e30).max_abs == np.inf
    assert only_change(a, b, atol=1e30, rtol=1e30).max_abs == np.inf


@pytest.mark.parametrize("atol, rtol", [(1e-3, 0), (0, 1e-2), (1e-3, 1e-3)])
def test_the_figures_are_those_of_numpy_across_blocks(atol, rtol):
    a = floats(300_000).astype(np.float64)
    b = a + floats(300_000, seed=1) * 1e-3
    change = only_change(a, b, atol=atol, rtol=rtol)
    assert change.differing == np.count_nonzero(~np.isclose(a, b, atol=atol, rtol=rtol))
    assert (change.max_abs, change.max_rel) == (abs(a - b).max(), (abs(a - b) / abs(b)).max())


def test_a_cast_is_a_change_that_a_tolerance_can_allow():
    w = floats(100)
    narrow = w.astype(ml_dtypes.bfloat16)
    assert only_change(w, w.astype(np.float64)).differing == 0
    assert only_change(w, narrow, rtol=1e-4).b == "bfloat16[100]"
    found = ckport.diff(w, narrow, rtol=2**-8)
    assert not found and 0 < found.tolerated[0].max_rel <= 2**-8


@pytest.mark.parametrize(
    "a, b, error",
    [
        (np.int64(2**62), np.int64(2**62 + 1), 1),
        (np.uint64(2**64 - 1), np.uint64(2**64 - 3), 2),
        (np.int64(-(2**63)), np.uint64(2**63), 2**64),
        (np.int64(2**53 + 1), np.float64(2**53), 1),
        (np.uint8(0), np.uint8(255), 255),
        (np.True_, np.False_, 1),
        (np.complex64(3 + 4j), np.complex64(0), 5),
        (2**80, 2**80 + 1, 1),
    ],
)
def test_errors_are_exact_in_every_kind_of_number(a, b, error):
    assert only_change(a, b, atol=0.5).max_abs == error


def test_text_tensors_are_counted_and_never_tolerated():
    change = only_change(np.array(["abc", "de"]), np.array(["abc", "dx"]), atol=1e9)
    assert (change.differing, change.max_abs) == (1, None)


def test_a_swap_of_equal_shapes_is_named():
    q, k = floats(4, 4), floats(4, 4, seed=1)
    found = ckport.diff({"q": q, "k": k}, {"q": k, "k": q})
    assert [(change.path, change.same_as) for change in found.changed] == [(("q",), ("k",)), (("k",), ("q",))]


def test_equal_tensors_pair_by_name_and_a_late_difference_is_no_rename():
    zeros, late = np.zeros(5000), np.append(np.zeros(4999), 1)
    found = ckport.diff({"x.b": zeros, "y.b": zeros, "u": zeros}, {"y": {"b": zeros}, "x": {"b": zeros}, "v": late})
    assert found.renamed == ((("y.b",), ("y", "b")), (("x.b",), ("x", "b")))
    assert (found.removed, found.added) == ((("u",),), (("v",),))


def test_transforms_and_the_step_apply_to_the_first(tmp_path):
    for step in (1, 2):
        ckport.save({"params": {"w": floats(3, seed=step)}}, tmp_path / "run", format=f"flax step={step}")
    params = [lambda ckpt: ckpt.subtree("params")]
    assert not ckport.diff(tmp_path / "run", {"w": floats(3, seed=1)}, transforms=params, step=1)
    assert ckport.diff(tmp_path / "run", {"w": floats(3, seed=1)}, transforms=params)


def test_errors_are_not_differences(tmp_path, cli):
    save_file({"w": floats(3)}, tmp_path / "a")
    status, _, err = cli("diff", tmp_path / "a", tmp_path / "absent")
    assert status == 2 and "absent" in err
    status, _, err = cli("diff", tmp_path / "a", tmp_path / "a", "--atol", "nan")
    assert status == 2 and "atol must be" in err


def test_a_tensor_that_fails_as_it_streams_is_named():
    short = Checkpoint({("w",): Tensor("uint8", [8], Data.stream(8, lambda: [b"abc"]))})
    with pytest.raises(ckport.Damaged, match="at 'w', it is cut short"):
        ckport.diff({"w": np.zeros(8, np.uint8)}, short)


def test_large_tensors_stream(tmp_path, request):
    w = np.zeros(12_000_000, np.float32)
    save_file({"w": w}, tmp_path / "a")
    w[[0, 5_000_000, -1]] = 1, 3, 2
    save_file({"w": w}, tmp_path / "b")
    tracemalloc.start()
    request.addfinalizer(tracemalloc.stop)
    (change,) = ckport.diff(tmp_path / "a", tmp_path / "b").changed
    peak = tracemalloc.get_traced_memory()[1]
    assert (change.differing, change.max_abs) == (3, 3)
    assert peak < w.nbytes / 2


def test_equal_checkpoints_need_no_numpy(tmp_path):
    save_file({"w": floats(300, 300)}, tmp_path / "a")
    code = "import sys, ckport; print(bool(ckport.diff(sys.argv[1], sys.argv[1])), 'numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "a"], text=True) == "False False\n"


def test_statistics_leave_out_and_count_what_is_not_finite(tmp_path, cli):
    long = floats(400_000)
    tree = {
        "odd": np.array([1, np.nan, 3, np.inf, -np.inf], ml_dtypes.bfloat16),
        "long": long,
        "big": np.array([2**63 - 1, 2**63 - 3]),
        "huge": np.array([1.5e308, 1.5e308]),
        "mask": np.array([True, False, False, False]),
        "complex": np.array([3 + 4j], np.complex64),
        "nans": np.array([np.nan]),
        "none": np.zeros((0, 2)),
    }
    ckport.save(tree, tmp_path / "a.msgpack")
    tensors = json.loads(cli("inspect", tmp_path / "a.msgpack", "--stats", "--json").out)["tensors"]
    assert {each["path"][0]: [each[key] for key in ("min", "max", "mean", "nan", "inf")] for each in tensors} == {
        "odd": [1, 3, 2, 1, 2],
        "long": [long.min(), long.max(), pytest.approx(long.mean(dtype=np.float64)), 0, 0],
        "big": [2**63 - 3, 2**63 - 1, 2.0**63, 0, 0],
        "huge": [1.5e308, 1.5e308, 1.5e308, 0, 0],
        "mask": [0, 1, 0.25, 0, 0],
        "complex": [5, 5, 5, 0, 0],
        "nans": [None, None, None, 1, 0],
        "none": [None, None, None, 0, 0],
    }
    assert "min=1 max=3 mean=2 nan=1 inf=2" in cli("inspect", tmp_path / "a.msgpack", "--stats").out

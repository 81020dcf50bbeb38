import zlib
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import ckport
from ckport import Checkpoint, Damaged, Data, Empty, Error, Kind, Opaque, Pattern, Tensor
from ckport._ir import data
from ckport._ir.recipes import computing, planning
from support import bits, floats


@given(st.lists(st.text("a/\\*.0 ", min_size=1), max_size=4).map(tuple))
def test_a_paths_text_parses_back(path):
    assert ckport.parse_path(ckport.path_text(path)) == path


@pytest.mark.parametrize(
    ("pattern", "path", "selected"),
    [
        ("a", ("a", "b"), True),
        ("a", ("ab",), False),
        ("a/", ("a", "b"), True),
        ("*", ("a", "b"), True),
        ("*/c", ("a", "b", "c"), False),
        ("**/c", ("a", "b", "c"), True),
        ("**/c", ("c",), True),
        ("**/c", ("abc",), False),
        ("a/**/c", ("a", "c"), True),
        ("**.bias", ("model", "fc.bias"), True),
        ("a/0", ("a", 0), True),
        ("a/0", ("a", "0"), True),
        ("a/b", ("a/b",), False),
        (r"a\/b", ("a/b",), True),
        ("a*", ("a/b",), True),
        (r"\*", ("a",), False),
        ("*" * 200 + "x", ("a" * 50,), False),
        ("w[0]", ("w[0]",), True),
    ],
)
def test_patterns(pattern, path, selected):
    assert Pattern(pattern).matches(path) is selected


def test_kinds_follow_their_containers():
    point = namedtuple("Point", "x y")
    ckpt = Checkpoint.from_tree({"a": OrderedDict(b=(1, [2, 3]), p=point(4, 5))})
    assert ckpt.subtree("a/b").to_tree() == (1, [2, 3])
    assert ckpt.map_paths(lambda path: ("top", *path)).kinds["top", "a", "p"].fields == ("x", "y")
    assert ckpt.map_paths(lambda path: ("z", *path[1:])).kinds["z",].name == "collections.OrderedDict"


def test_a_kind_that_no_longer_fits_becomes_a_dict():
    ckpt = Checkpoint.from_tree({"l": [1, 2, 3], "p": namedtuple("Point", "x y")(4, 5)})
    holed = ckpt.map_paths(lambda path: None if path[1] in (1, "x") else path)
    assert holed.to_tree() == {"l": {0: 1, 2: 3}, "p": {"y": 5}}
    assert not holed.kinds


def test_a_graft_keeps_its_place_and_its_kind():
    frozen = Checkpoint.from_tree(ckport.Node(Kind("dict", "Frozen"), {"w": 1}))
    ckpt = (
        Checkpoint.from_tree({"a": [0, {"x": 1, "y": 2}, 3], "e": []}).graft(("a", 1), frozen).graft(("e", 0), frozen)
    )
    assert ckpt.to_tree() == {"a": [0, {"w": 1}, 3], "e": [{"w": 1}]}
    assert ckpt.kinds["a", 1].name == "Frozen"


def test_paths_never_merge():
    ckpt = Checkpoint.from_tree({"a": 1, "b": 2})
    with pytest.raises(Error, match="'a' and 'b' would both become 'c'"):
        ckpt.map_paths(lambda path: ("c",))
    with pytest.raises(Error, match="both a leaf and a parent"):
        ckpt.map_paths(lambda path: ("a",) if path == ("a",) else ("a", "b"))


def test_a_missing_path_suggests_the_nearest():
    with pytest.raises(Error, match="Did you mean 'params/Dense_0'"):
        Checkpoint.from_tree({"params": {"Dense_0": 1}}).subtree("params/dense_0")


def test_ties_cycles_empties_and_odd_keys():
    shared = floats(2)
    tree = {"a": shared, "b": shared, "c": shared.copy(), (1, 2): (), "(1, 2)": 0}
    tree["self"] = tree
    with pytest.warns(ckport.Note, match="became their text"):
        ckpt = Checkpoint.from_tree(tree)
    assert ckpt["a",] is ckpt["b",] is not ckpt["c",]
    assert (ckpt["(1, 2) #2",], ckpt["(1, 2)",], type(ckpt["self",])) == (Empty(Kind("tuple")), 0, Opaque)
    halved = ckpt.map_tensors(lambda tensor: tensor.slice(0, 0, 1))
    assert halved["a",] is halved["b",]


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Makes small tensors take the paths that large ones do."""
    for module in (data, computing, planning):
        monkeypatch.setattr(module, "CHUNK", 8)
    monkeypatch.setattr(data, "PIECE", 24)
    monkeypatch.setattr(data, "TINY", 8)


@given(array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=5), st.booleans(), st.data())
def test_views_agree_with_numpy(tiny_chunks, shape, streamed, draw):
    array = floats(*shape)
    content = Data.stream(array.nbytes, lambda: [array.tobytes()]) if streamed else Data.of(array.tobytes())
    tensor = Tensor("float32", shape, content)
    axes, axis = draw.draw(st.permutations(range(len(shape)))), draw.draw(st.integers(0, len(shape) - 1))
    cut = draw.draw(st.integers(0, shape[axis]))
    low, high = tensor.slice(axis, 0, cut), tensor.slice(axis, cut, shape[axis])
    assert bits(tensor.transpose(axes).numpy()) == bits(array.transpose(axes))
    assert bits(Tensor.concat([high, low], axis).numpy()) == bits(np.roll(array, -cut, axis))


@given(st.integers(0, 80), st.integers(0, 80))
def test_any_range_of_an_elementwise_function_is_right(tiny_chunks, one, other):
    array = floats(10)
    wide = Tensor.from_function(np.float64, Tensor.from_array(array), dtype="float64", elementwise=True)
    start, stop = sorted((one, other))
    assert wide.data.read(start, stop) == array.astype("f8").tobytes()[start:stop]


@pytest.mark.parametrize("code", [">f4", ">c8", ">i2", ">U2"])
def test_big_endian_bytes_come_out_little_endian(code):
    array = np.arange(6).astype(code)
    little = array.astype(array.dtype.newbyteorder("<"))
    ranged = Tensor.from_range(Data.of(array.tobytes()), 0, array.dtype.name, [6], big_endian=True)
    assert ranged.data.read() == Tensor.from_array(array).data.read() == little.tobytes()


def test_a_function_runs_only_when_read_and_must_keep_its_word():
    calls = []
    lazy = Tensor.from_function(lambda array: calls.append(1) or array[:1], Tensor.from_array(floats(3)))
    assert not calls
    with pytest.raises(Error, match=r"gave float32\[1\], not float32\[3\]"):
        lazy.numpy()


@pytest.mark.parametrize("chunks", [[b"abc"], [b"abcd", b"e"]])
def test_a_stream_of_the_wrong_length_is_damage(chunks):
    with pytest.raises(Damaged):
        list(Tensor("uint8", [4], Data.stream(4, lambda: chunks)).blocks())


def test_a_checksum_is_judged_whole_in_pieces_and_for_a_part(tiny_chunks):
    content = bytes(range(100))
    assert Data.of(content).checked(zlib.crc32(b"x" + content), "it", seed=zlib.crc32(b"x")).read() == content
    for read in (Data.read, lambda it: it.slice(3, 9).read(), lambda it: (it.read(40), it.read(0, 40))):
        with pytest.raises(Damaged, match="checksum"):
            read(Data.of(content).checked(zlib.crc32(content) ^ 1, "it"))

"""What programs and users hand to the core, at its edges."""

from __future__ import annotations

import dataclasses
import io
import logging
import threading
from functools import partial

import fsspec
import numpy as np
import pytest

import ckport
from ckport import Checkpoint, Damaged, Error, Pattern, Tensor
from support import bits, filled, floats, registry_with
from trees import result


def block(*shape, dtype="int8"):
    return Tensor.from_array(np.zeros(shape, dtype))


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([((0, 0), block(4, 2)), ((0, 2), block(3, 2))], r"leave a gap at \[3, 2\]"),
        ([((0, 0), block(4, 3)), ((0, 2), block(4, 2))], r"overlap at \[0, 2\]"),
        ([((0, 0), block(2, 4)), ((0, 0), block(2, 4))], r"overlap at \[0, 0\]"),  # as many elements as are needed
        ([], r"leave a gap at \[0, 0\]"),
        ([((1, 0), block(4, 4))], "reaches beyond"),
        ([((0, 0), block(4, 4, dtype="uint8"))], r"is uint8\[4, 4\]"),
    ],
)
def test_pieces_must_cover_their_tensor_exactly_once(pieces, message):
    with pytest.raises(Damaged, match=message):
        Tensor.from_pieces("int8", (4, 4), pieces)


def test_pieces_need_be_neither_in_order_nor_on_a_grid():
    whole = floats(3, 3)
    boxes = [np.s_[1:3, 0:1], np.s_[0:1, 0:2], np.s_[2:3, 1:3], np.s_[0:2, 2:3], np.s_[1:2, 1:2]]
    pieces = [((rows.start, columns.start), Tensor.from_array(whole[rows, columns])) for rows, columns in boxes]
    assert bits(Tensor.from_pieces("float32", (3, 3), pieces).numpy()) == bits(whole)


@pytest.mark.parametrize(
    ("parts", "keys"),
    [
        ("q[0],q[1]", ["q[0]", "q[1]"]),
        ("[a],[b]", ["[a]", "[b]"]),
        ("[a,b]", ["a", "b"]),
        ("(a,b)", ["a", "b"]),
        ("[q[0],q[1]]", ["q[0]", "q[1]"]),
    ],
)
def test_only_brackets_around_a_whole_list_are_taken_off(parts, keys):
    assert list(result({"q": floats(4)}, f"chunk q {parts} axis=0")) == keys


class Keep:
    def __init__(self, pattern: Pattern, *, limit: int = 9) -> None:
        self.pattern, self.limit = pattern, limit

    def __call__(self, ckpt: Checkpoint) -> Checkpoint:
        return ckpt.replace({path: ckpt[path] for path in ckpt.match(self.pattern)[: self.limit]})


@dataclasses.dataclass
class KeepAsData(Keep):
    pattern: Pattern
    limit: int = 9


class Factory:
    def __call__(self, pattern: Pattern, limit: int = 9) -> ckport.Transform:
        return Keep(pattern, limit=limit)


@pytest.mark.parametrize("factory", [Keep, KeepAsData, Factory(), partial(Keep, limit=1)])
def test_any_callable_is_a_transforms_factory(here, factory):
    filled("a.npz")
    registry = registry_with(lambda it: it.add_transform("keep", factory))
    assert list(ckport.load("a.npz", transforms=["keep * limit=2"], registry=registry)) == ["a", "b"]


def test_a_bare_array_in_a_checkpoint_becomes_a_tensor_and_keeps_its_tie():
    array = floats(2)
    ckpt = Checkpoint({("a",): array, ("b",): array, ("n",): np.int8(1)})
    assert list(map(str, ckpt.tensors.values())) == ["float32[2]", "float32[2]", "int8[]"]
    assert ckpt["a",] is ckpt["b",]
    with pytest.raises(Error, match=r"'a' is a list, which is not a leaf\. Use Checkpoint\.from_tree"):
        Checkpoint({("a",): [array]})


def test_a_mask_is_kept_or_reported(here):
    masked = np.ma.masked_array([1, 2], mask=[False, True])
    ckport.save({"w": masked}, "a.npz")
    assert np.load("a.npz")["w/mask"].tolist() == [False, True]
    with pytest.warns(ckport.Note, match="mask of a masked array was left out"):
        Tensor.from_array(masked)


def test_a_file_can_be_written_at_the_top_of_memory():
    memory = fsspec.filesystem("memory")
    filled("memory://top.npz", 7)
    try:
        assert np.load(io.BytesIO(memory.cat("top.npz")))["a"][0, 0] == 7
        assert not [name for name in memory.find("/") if name.startswith("/.ckport")]
    finally:
        memory.rm("top.npz")


def test_waiting_for_anothers_lock_is_told(tmp_path, caplog):
    is_told = threading.Event()
    caplog.handler.addFilter(lambda record: is_told.set() or True)
    writer = threading.Thread(target=filled, args=[tmp_path / "a.npz"])
    place = ckport.Location(tmp_path)
    with caplog.at_level(logging.WARNING), place.store.lock(place.path):
        writer.start()
        assert is_told.wait(60) and not (tmp_path / "a.npz").exists()
    writer.join()
    assert caplog.messages == [f"ckport: waiting for another process that writes to {tmp_path}"]
    assert (tmp_path / "a.npz").exists()

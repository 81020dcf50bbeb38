import numpy as np
import pytest

from support import bits, floats
from trees import applied, exact, notes, refusal, result

X = floats(2, 3, 4)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("transpose 2,0,1", X.transpose(2, 0, 1)),
        ("transpose -1,1,0", X.T),
        ("reshape 4,-1", X.reshape(4, 6)),
        ("reshape -1", X.ravel()),
        ("index 1", X[1]),
        ("index -1 axis=-1", X[..., -1]),
        ("merge-axes 1 2", X.reshape(2, 12)),
        ("merge-axes 0 -1", X.ravel()),
    ],
)
def test_each_does_as_numpy_to_what_it_selects_and_keeps_ties(spec, expected):
    other = floats(5)
    ckpt = applied({"params": {"a": X, "b": X, "rate": 0.5}, "other": other}, f"{spec} params")
    assert ckpt["params", "a"] is ckpt["params", "b"]
    assert exact(result(ckpt)) == exact({"params": {"a": expected, "b": expected, "rate": 0.5}, "other": other})


def test_reshape_makes_a_scalar():
    assert bits(result({"a": np.ones(1)}, "reshape ()")["a"]) == bits(np.float64(1))


def test_index_spares_a_scalar_unless_it_is_named():
    tree = {"w": X, "epoch": np.int32(3)}
    assert exact(result(tree, "index 0")) == exact({"w": X[0], "epoch": np.int32(3)})
    assert notes(tree, "index 0") == {"index left scalars unchanged: 'epoch'.": False}
    with refusal("at 'epoch'", "no axis 0"):
        applied(tree, "index 0 w epoch")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("transpose 1,0", ["at 'w'", "float32[2, 3, 4] does not have 2 axes"]),
        ("transpose 0,0,1", ["not an order"]),
        ("reshape 5,-1", ["at 'w'", "cannot take the shape [5, -1]"]),
        ("reshape -1,-1", ["not a shape"]),
        ("index 2", ["at 'w'", "no element 2"]),
        ("merge-axes 2 1", ["does not come before"]),
        ("merge-axes 2 3", ["no axis 3"]),
        ("index 0 step", ["'step' matches no tensor"]),
    ],
)
def test_a_mistake_is_refused_with_the_tensor(spec, message):
    with refusal(*message):
        applied({"w": X, "step": 3}, spec)

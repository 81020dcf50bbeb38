import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import floats
from trees import applied, exact, refusal, result, trees


@given(st.lists(st.integers(0, 3), min_size=3, max_size=3), st.integers(-3, 2))
def test_chunk_cuts_as_numpy_and_concat_undoes_it(sizes, axis):
    shape = [2, 3, 4]
    shape[axis] = sum(sizes)
    fused = {"layers": [{"qkv": {"kernel": floats(*shape), "bias": None}, "qkv_norm": floats(2)}]}
    apart = result(fused, f"chunk qkv q,k,v axis={axis} sizes={','.join(map(str, sizes))}")
    pieces = np.split(floats(*shape), np.cumsum(sizes)[:-1], axis)
    expected = {name: {"kernel": piece, "bias": None} for name, piece in zip("qkv", pieces, strict=True)}
    assert exact(apart) == exact({"layers": [{**expected, "qkv_norm": floats(2)}]})
    assert exact(result(apart, f"concat q,k,v qkv axis={axis}")) == exact(fused)


def test_a_name_is_found_between_dots_and_only_where_a_pattern_allows():
    w = floats(6, 2)
    flat = {"a.in_proj_weight": w, "b.in_proj_weight": w}
    apart = result(flat, "chunk in_proj_weight q.weight,k.weight,v.weight a.* axis=0")
    assert exact(apart) == exact(
        {"a.q.weight": w[:2], "a.k.weight": w[2:4], "a.v.weight": w[4:], "b.in_proj_weight": w}
    )
    assert exact(result(apart, "concat q.weight,k.weight,v.weight in_proj_weight axis=0")) == exact(flat)


def test_concat_follows_the_order_of_the_spec():
    q, k = floats(1), floats(2)
    assert exact(result({"k": k, "q": q}, "concat q,k qk axis=0")) == exact({"qk": np.concatenate([q, k])})


def test_ties_survive_both_ways():
    fused = floats(4)
    apart = applied({"a": {"qk": fused}, "b": {"qk": fused}}, "chunk qk q,k axis=0")
    assert apart["a", "k"] is apart["b", "k"]
    again = applied(apart, "concat q,k qk axis=0")
    assert again["a", "qk"] is again["b", "qk"]


def each_array(tree, change):
    return jax.tree.map(lambda leaf: np.asarray(change(leaf)) if isinstance(leaf, np.ndarray) else leaf, tree)


@given(trees(st.sampled_from(["w", "b", "0", "Block_3"])), st.integers(1, 12), st.sampled_from([0, -1]), st.booleans())
def test_layers_stack_in_numeric_order_and_unstack_again(layer, depth, axis, as_list):
    layer["always"] = floats(2)
    layers = [each_array(layer, lambda array, n=n: array + n) for n in range(depth)]
    named = {f"Block_{n}": layers[n] for n in sorted(range(depth), key=str)}
    tree, name = ({"blocks": layers}, "blocks/{}") if as_list else (named, "Block_{}")
    stack = result({"params": tree}, f"stack-layers {name} blocks axis={axis}")
    expected = each_array(layer, lambda array: np.stack([array + n for n in range(depth)], axis))
    assert exact(stack) == exact({"params": {"blocks": expected}})
    assert exact(result(stack, f"unstack-layers blocks {name} axis={axis}")) == exact({"params": tree})


def test_each_stack_has_its_own_depth_and_may_count_from_one():
    flat = {
        f"{side}.h.{n}.w": floats(2, seed=n) for side, depth in [("enc", 3), ("dec", 2)] for n in range(1, depth + 1)
    }
    stack = result(flat, "stack-layers h.{} h start=1")
    assert {key: value.shape for key, value in stack.items()} == {"enc.h.w": (3, 2), "dec.h.w": (2, 2)}
    assert exact(result(stack, "unstack-layers h h.{} start=1")) == exact(flat)


def test_stacked_layers_compute_the_same_under_nn_scan():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.tanh(nn.Dense(3)(x)), None

    class Looped(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(11):
                x, _ = Block()(x, None)
            return x

    class Scanned(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.scan(Block, variable_axes={"params": 0}, length=11)(name="blocks")(x, None)[0]

    x = floats(2, 3)
    variables = jax.device_get(Looped().init(jax.random.key(0), x))
    scanned = Scanned().apply(result(variables, "stack-layers Block_{} blocks"), x)
    np.testing.assert_allclose(scanned, Looped().apply(variables, x), atol=1e-5)


V = floats(4)


@pytest.mark.parametrize(
    ("tree", "spec", "message"),
    [
        ({"qkv": V}, "chunk qkv q,k", ["needs axis="]),
        ({"qkv": V}, "chunk qkv q,k,v axis=0", ["at 'qkv'", "3 equal parts", "sizes="]),
        ({"qkv": V}, "chunk qkv q,k axis=0 sizes=1,2", ["the sizes [1, 2]"]),
        ({"qkv": V}, "chunk qkv q,k axis=0 sizes=4", ["one size for each"]),
        ({"qkv": V}, "chunk qkv q,q axis=0", ["different names"]),
        ({"qkv": V}, "chunk qk q,k axis=0", ["no path has 'qk'", "'qkv'"]),
        ({"qk": V, "q": V}, "chunk qk q,k axis=0", ["'q' would exist twice"]),
        ({"q.bias": V, "v.bias": V}, "concat q,k,v qkv axis=0", ["'q.bias' but no 'k.bias'"]),
        ({"q": V, "k": None}, "concat q,k qk axis=0", ["neither all tensors"]),
        ({"q": V, "k": floats(4, 1)}, "concat q,k qk axis=0", ["float32[4] and float32[4, 1]"]),
        ({"l0": V, "l2": V}, "stack-layers l{} l", ["no 'l1'"]),
        ({"l0": V, "l1": floats(3)}, "stack-layers l{} l", ["float32[4]", "float32[3]"]),
        ({"l0": {"w": V, "b": V}, "l1": {"w": V}}, "stack-layers l{} l", ["'l0/b' but no 'l1/b'"]),
        ({"l0": V}, "stack-layers l l", ["needs one {}"]),
        ({"l": {"w": V, "b": floats(3)}}, "unstack-layers l l{}", ["float32[4]", "float32[3]"]),
        ({"l": None}, "unstack-layers l l{}", ["no tensor with layers"]),
    ],
)
def test_a_mistake_is_refused_with_its_place(tree, spec, message):
    with refusal(*message):
        applied(tree, spec)

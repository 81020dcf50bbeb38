from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import ckport
from support import bits, floats
from trees import applied, exact, notes, refusal, result


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Saves a tree in the working directory, and gives the name."""
    monkeypatch.chdir(tmp_path)

    def save(tree, name="other.safetensors", **options):
        ckport.save(tree, name, **options)
        return name

    return save


def model(seed):
    return {"params": {"layers": [floats(2, 3, seed=seed)]}, "count": np.int32(seed), "epoch": seed}


def test_stack_joins_tensors_across_formats_and_index_takes_each_member_back(saved):
    stack = result(model(0), f"stack {saved(model(1), 'b.msgpack')} {saved(model(2))}")
    assert stack["params"]["layers"][0].shape == (3, 2, 3)
    for seed in range(3):
        assert exact(result(stack, f"index {seed}")) == exact(model(seed) | {"epoch": 0})


def test_stack_keeps_the_sources_companions(saved):
    source = ckport.Checkpoint.from_tree(model(0)).with_metadata(companions={"config.yaml": ckport.Data.of(b"a: 1")})
    assert applied(source, f"stack {saved(model(1))}").metadata == source.metadata


def test_a_tie_stays_one_only_if_every_checkpoint_has_it(saved):
    a, b = floats(2), floats(2, seed=1)
    tied = applied({"x": a, "y": a}, f"average {saved({'x': b, 'y': b})}")
    assert tied["x",] is tied["y",]
    apart = result({"x": a, "y": a}, f"stack {saved({'x': a, 'y': b}, 'apart.safetensors')}")
    assert exact(apart) == exact({"x": np.stack([a, a]), "y": np.stack([a, b])})


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.complex64])
def test_average_sums_in_float64_and_takes_integers_from_the_source(saved, dtype):
    # The first column overflows float16 when summed, and the second loses its 1 in float32.
    edges = [[60000, 2.0**15], [60000, 2.0**-14], [60000, -(2.0**15)]]
    arrays = [np.concatenate([edge, floats(300_000, seed=seed)]).astype(dtype) for seed, edge in enumerate(edges)]
    others = [saved({"w": arrays[n], "count": np.int32(n), "epoch": n}, f"{n}.safetensors") for n in (1, 2)]
    mean = result({"w": arrays[0], "count": np.int32(0), "epoch": 0}, f"average {' '.join(others)}")
    wide = np.stack(arrays).astype("c16" if dtype is np.complex64 else "f8")
    assert exact(mean) == exact({"w": wide.mean(0).astype(dtype), "count": np.int32(0), "epoch": 0})


def test_average_last_counts_back_from_the_chosen_step(saved):
    for step in (8, 9, 10, 11):
        saved({"w": np.full(1, step, "f4")}, "run", format=f"flax step={step}")
    with pytest.warns(ckport.Note, match=r"steps 11, 10, 9 "):
        assert ckport.load("run", transforms=["average last=3"])["w"] == 10
    with pytest.warns(ckport.Note, match="steps 10, 9 "):
        assert ckport.load("run", transforms=["average last=2"], step=10)["w"] == 9.5
    assert result({"w": np.zeros(1, "f4")}, "average run step=8")["w"] == 4
    with refusal("3 steps before step 11"):
        ckport.load("run", transforms=["average last=5"])


def test_at_names_the_subtree_in_whichever_checkpoint_has_it(saved):
    a, b = floats(2), floats(2, seed=1)
    whole = saved({"params": {"params": {"w": b}}, "opt": floats(5)})
    part = saved({"params": {"w": b}}, "part.safetensors")
    both = {"params": {"w": np.stack([a, b])}}
    source = {"params": {"params": {"w": a}}, "opt": a}
    assert exact(result(source, f"stack {whole} at=params")) == exact({"params": both, "opt": a})
    assert exact(result(source, "subtree params", f"stack {whole} at=params")) == exact(both)
    assert exact(result(source, "nest model", f"stack {part} at=model/params")["model"]["params"]) == exact(both)


def test_every_difference_between_members_is_listed(saved):
    other = saved({"w": floats(3), "extra": floats(1), "half": np.ones(1, "f2")})
    with refusal(other, "'w' is float32[2] in the source and float32[3] there", "'b'", "'half'", "'extra'"):
        applied({"w": floats(2), "b": floats(1), "half": floats(1)}, f"stack {other}")


@pytest.mark.parametrize("spec", ["stack", "average", "average last=0", "average other.safetensors last=2"])
def test_the_others_must_be_named_in_one_way(saved, spec):
    saved(model(1))
    with refusal():
        applied(model(0), spec)


def test_a_misspelt_at_is_refused(saved):
    with refusal("no 'parms'"):
        applied(model(0), f"stack {saved(model(1))} at=parms")


def test_merge_fills_only_what_is_missing_and_says_so(saved):
    fresh = saved({"params": {"body": floats(2, seed=1), "head": {"w": floats(3)}}, "opt": {"mu": floats(1)}})
    source = {"params": {"body": floats(2), "old": floats(4)}, "opt": {}}
    expected = {"params": {**source["params"], "head": {"w": floats(3)}}, "opt": {"mu": floats(1)}}
    assert exact(result(source, f"merge {fresh}")) == exact(expected)
    assert notes(source, f"merge {fresh}") == {f"merge filled from {fresh}: 'params/head/w', 'opt/mu'.": False}
    assert exact(result(source, f"merge {fresh} at=params/head")) == exact(expected | {"opt": {}})


def test_merge_makes_lists_and_namedtuples_whole_again(saved):
    pair = namedtuple("Pair", ["mu", "nu"])
    tree = {"layers": [floats(1), floats(2), floats(3)], "state": pair(floats(4), floats(5))}
    merged = applied(tree, "drop layers/0 state/mu", f"merge {saved(tree)}")
    assert list(merged) == list(applied(tree))
    assert merged.kinds == applied(tree).kinds


def test_merge_takes_the_key_0_for_the_key_0_as_text(saved):
    other = saved({"layers": {"0": floats(1, seed=1), "1": floats(2)}})
    assert exact(result({"layers": [floats(1)]}, f"merge {other}")) == exact({"layers": [floats(1), floats(2)]})


def test_merge_keeps_a_tensor_of_another_shape_and_warns(saved):
    other = saved({"head": floats(5)})
    assert bits(result({"head": floats(3)}, f"merge {other}")["head"]) == bits(floats(3))
    assert any("kept 'head' as float32[3]" in text for text in notes({"head": floats(3)}, f"merge {other}"))
    with refusal("'head' is a container in one checkpoint and a leaf in the other"):
        applied({"head": {"w": floats(3)}}, f"merge {other}")

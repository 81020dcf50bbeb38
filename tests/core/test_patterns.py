"""Paths and patterns can be typed as `inspect` shows them, and what matched before means what it did."""

import numpy as np
import pytest
from hypothesis import given, strategies

import ckport
from ckport import Checkpoint, Error, Pattern

pytestmark = pytest.mark.usefixtures("here")

TF = ["net/fc/kernel", "net/fc/kernel/Adam", "net/fc/bias", "net/step"]


def flat(*names):
    return Checkpoint({name: np.full(2, number) for number, name in enumerate(names)})


def selected(pattern, *names):
    return [name for (name,) in flat(*names).match(pattern)]


def after(ckpt, *specs):
    for spec in specs:
        ckport.save(ckpt, "in.pkl", overwrite=True)
        ckpt = Checkpoint.from_tree(ckport.load("in.pkl", transforms=[spec]))
    return ckpt


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [
        ("h.{1,3}.w", [1, 3]),
        ("h.{0..2}.w", [0, 1, 2]),
        ("h.{11..9}.w", [9, 10, 11]),
        ("h.{0,10..11}.*", [0, 10, 11]),
        ("h.{1,3}*", [1, 3]),
        ("*{1..2}.w", [1, 2]),
        ("h.1{0..1}.w", [10, 11]),
        ("{h.0,h.{2..3}}.{w,b}", [0, 2, 3]),
        ("h.1{,2}.w", [1, 12]),
        ("h.{12..99999999999}.w", [12, 13]),
    ],
)
def test_braces(pattern, numbers):
    assert selected(pattern, *(f"h.{n}.w" for n in range(14))) == [f"h.{n}.w" for n in numbers]


@given(strategies.integers(0, 1200), strategies.integers(0, 1200))
def test_a_range_is_exactly_its_numbers(first, last):
    plain, padded = Pattern(f"{{{first}..{last}}}"), Pattern(f"{{{first:05}..{last:05}}}")
    wanted = list(range(min(first, last), max(first, last) + 1))
    assert [n for n in range(1300) if plain.matches((n,))] == wanted
    assert [n for n in range(1300) if padded.matches((f"{n:05}",))] == wanted


@pytest.mark.parametrize("name", ["a{1,2}", "a{}", "a{1}", "a{1,2", "a{1..2}"])
def test_a_name_with_braces_of_its_own_comes_first(name):
    assert selected(name, "a1", name) == [name]


def test_braces_reach_into_a_long_list_of_values():
    assert Checkpoint.from_tree({"loss": [0.5] * 999}).match("loss/{3,7..8}") == [("loss", n) for n in (3, 7, 8)]


def test_what_inspect_shows_folded_can_be_typed_back(cli):
    names = [f"layers.{n}.experts.{e}.w" for n in range(12) for e in range(4)]
    ckport.save(flat("head", *names), "m.safetensors")
    shown = cli("inspect", "m.safetensors").out.splitlines()[2].split()[0]
    assert shown == "layers.{0..11}.experts.{0..3}.w"
    assert list(ckport.load("m.safetensors", transforms=[f"drop {shown}"])) == ["head"]


def test_a_list_of_patterns_keeps_the_commas_in_braces():
    state = {f"fc{n}.weight": np.zeros((2, 3)) for n in (1, 2, 3)}
    ported = after(Checkpoint(state), "torch-to-flax linear=fc{1,2},fc3")
    assert {tensor.shape for tensor in ported.tensors.values()} == {(3, 2)}


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("net/fc/kernel", TF[:1]),
        (r"net\/fc\/kernel", TF[:1]),
        ("**/kernel", TF[:1]),
        ("**/Adam*", TF[1:2]),
        ("net/fc", TF[:3]),
        ("net/fc/kernel/", TF[:2]),
        ("net/*", TF),
        ("net", TF),
        ("net/*/{bias,kernel}", [TF[0], TF[2]]),
    ],
)
def test_a_slash_may_be_one_inside_a_name(pattern, wanted):
    assert selected(pattern, *TF) == wanted


def test_a_real_container_comes_before_a_name_with_a_slash():
    ckpt = Checkpoint({("a/b",): 1, ("a", "b"): 2})
    assert ckpt.match("a/b") == ckpt.match("**/b") == [ckpt.find("a/b")] == [("a", "b")]
    assert (ckpt["a/b"], ckpt[r"a\/b"]) == (2, 1)


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ("subtree net/fc", ["kernel", "kernel/Adam", "bias"]),
        ("copy net/fc/bias net/head/bias", [*TF, "net/head/bias"]),
        ("copy net/fc/bias net/step overwrite=true", TF),
        ("rename ^net/fc/ dense/", ["dense/kernel", "dense/kernel/Adam", "dense/bias", "net/step"]),
        ("chunk fc a,b **/bias axis=0", [*TF[:2], "net/a/bias", "net/b/bias", "net/step"]),
    ],
)
def test_transforms_take_such_names(spec, names):
    assert list(after(flat(*TF), spec)) == [(name,) for name in names]


def test_cast_knows_when_such_a_name_is_spelt_out():
    assert after(flat(*TF), "cast float32 net/step")["net/step"].dtype == "float32"
    assert after(flat(*TF), "cast float32 net/fc")["net/fc/bias"].dtype == "int64"


def test_a_mistake_in_such_a_name_gets_a_suggestion():
    with pytest.raises(Error, match=r"has no 'net/fc/bais'\. Did you mean .*bias"):
        flat(*TF).find("net/fc/bais")

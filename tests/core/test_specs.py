from typing import Literal

import pytest

import ckport
from ckport import Error, Path, Pattern, Size


@pytest.fixture
def given(tmp_path):
    """What a factory is called with, for a spec."""
    calls = []

    def probe(
        where: Path,
        *patterns: Pattern,
        axes: tuple[int, ...] = (),
        mode: Literal["a", "b"] = "a",
        size: Size | None = None,
        dry_run=False,
    ):
        calls.append((where, [pattern.text for pattern in patterns], axes, mode, size, dry_run))
        return lambda ckpt: ckpt

    registry = ckport.Registry()
    registry.add_transform("probe", probe)
    ckport.save({"w": 1}, tmp_path / "in.pkl")

    def run(spec):
        ckport.open(tmp_path / "in.pkl", transforms=[spec], registry=registry)
        return calls[-1]

    return run


def test_options_take_the_types_of_the_signature(given):
    found = given("probe a/0 x* axes=1,-2 mode=b size=1.5KiB dry-run=true")
    assert found == (("a", "0"), ["x*"], (1, -2), "b", 1536, True)


def test_quotes_group_and_backslashes_stay(given):
    assert given(r"""probe "my dir" '\d "x"' epoch=1-step=4.ckpt "mode=b" '' """)[:2] == (
        ("my dir",),
        [r'\d "x"', "epoch=1-step=4.ckpt", "mode=b", ""],
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("prob a", "Did you mean 'probe'"),
        ("probe", "needs WHERE"),
        ("probe a mdoe=b", "no option 'mdoe'. Did you mean 'mode'"),
        ("probe a mode=c", r"wants a\|b for mode, not 'c'"),
        ("probe a size=big", "wants SIZE for size"),
        ("probe a mode=a mode=b", "twice"),
        ("probe 'a", "not closed"),
    ],
)
def test_a_bad_spec_says_what_to_write(given, spec, message):
    with pytest.raises(Error, match=message):
        given(spec)

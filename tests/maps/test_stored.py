"""A map of version 1 keeps its meaning."""

import pytest

import ckport
from support import ROOT

SAMPLE = ROOT / "tests/stored/map-1"


@pytest.mark.parametrize("scan", ["true", "false"])
def test_it_gives_what_it_gave(scan):
    left, right = SAMPLE / "left.safetensors", SAMPLE / f"right-scan-{scan}.safetensors"
    spec = f"map '{SAMPLE / 'every-statement.map'}'"
    assert not ckport.diff(left, right, transforms=[f"{spec} scan={scan} bare=false"])
    assert not ckport.diff(right, left, transforms=[f"{spec} reverse=true"])

"""Checkpoints that a file holds as bytes."""

from pathlib import Path

import pytest

import ckport
from support import registry_with

pytestmark = pytest.mark.usefixtures("here")


class Asking(ckport.Format):
    def read(self, source, *, nested: bool = False):
        return ckport.Checkpoint({("nested",): nested})


class Refining(ckport.Format):
    def read(self, source, base):
        return base


@pytest.mark.parametrize("name", ["", "asking", "refining"])
@pytest.mark.parametrize("nested", [False, True])
def test_the_option_reaches_a_format_that_declares_it(name, nested):
    def register(registry):
        registry.add_format("asking", Asking, magic=b"ASK")
        registry.add_format("refining", Refining, refines="asking")

    Path("file").write_bytes(b"ASK")
    assert ckport.load("file", format=f"{name} nested={nested}", registry=registry_with(register)) == {"nested": nested}

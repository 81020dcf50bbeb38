"""Mutated bytes seldom leave a pickle sound. Here the trees of ranks' files are, with one field made of junk."""

import random

import pytest

import ckport
from ckport import Checkpoint, Data, Node, Tensor
from ckport_plugins.formats.ranks import deepspeed, joining, trees
from fuzz.targets import opens
from support import CORPUS

JUNK = [None, -1, 0, 1, 3, 1 << 62, "text", 0.5, {}, [], [[]], [1 << 40], [0, 0, 0], {"dim": 5}]
JUNK += [Tensor("int8", shape, Data.of(bytes(size))) for shape, size in [((), 1), ((0,), 0), ((2, 3), 6)]]


def places(node):
    for key, child in node.items():
        yield node, key
        if type(child) is Node and key not in ("ds_config", "param_groups", "param_slice_mappings"):
            yield from places(child)


@pytest.mark.parametrize("case", ["fsdp1-sharded-tensor", "fsdp2-dtensor", "zero2", "zero3"])
def test_junk_in_any_field_opens_or_gives_a_deliberate_error(case, monkeypatch, request):
    chance, parsed = random.Random(case), {}

    def read_with_junk(file, registry):
        if file.name not in parsed:
            parsed[file.name] = trees.read_rank(file, registry)
        tree = parsed[file.name].to_nodes()
        if chance.random() < 0.6:
            node, key = chance.choice(list(places(tree)))
            node[key] = chance.choice(JUNK)
        return Checkpoint.from_tree(tree)

    for module in (deepspeed, joining):
        monkeypatch.setattr(module, "read_rank", read_with_junk)
    count = 2000 if request.config.getoption("--thorough") else 40
    opened = [opens(lambda: ckport.open(CORPUS / "ranks" / case / "checkpoint")) for _ in range(count)]
    assert any(opened) and not all(opened)

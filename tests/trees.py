"""What the tests of transforms share: applying specs to a tree in memory, and comparing trees to the last bit."""

import re

import numpy as np
import pytest
from hypothesis import strategies as st

import ckport
from ckport._engine import transforming
from ckport._engine.context import start_operation
from ckport._ir.notes import Notes, collecting
from support import bits, floats


def applied(tree, *specs):
    """The lazy checkpoint that the specs make of a tree. Their notes are left to `notes`."""
    ckpt = tree if isinstance(tree, ckport.Checkpoint) else ckport.Checkpoint.from_tree(tree)
    with collecting():
        return transforming.apply(ckpt, specs, "the tree", start_operation(None, Notes()))


def result(tree, *specs):
    """The same, as nested NumPy arrays."""
    with collecting():
        return applied(tree, *specs).to_tree(ckport.Tensor.numpy)


def notes(tree, *specs):
    """What is noted while the specs are applied and every tensor is read, and whether each is a loss."""
    with collecting() as noted:
        transforming.apply(
            ckport.Checkpoint.from_tree(tree), specs, "the tree", start_operation(None, Notes())
        ).to_tree(ckport.Tensor.numpy)
    return noted.is_loss


def refusal(*fragments):
    """Expects a `ckport.Error` whose message has these texts in order, and which no stray exception caused."""
    return pytest.raises(ckport.Error, match="(?s)^(?!.* met [A-Z]).*" + ".*".join(map(re.escape, fragments)))


def exact(tree):
    """A tree in a form whose `==` sees types, dtypes and bits, and not the order of a dict."""
    if isinstance(tree, dict):
        return {key: exact(child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(exact, tree))
    return bits(tree) if hasattr(tree, "dtype") else (type(tree), tree)


shapes = st.lists(st.integers(0, 3), max_size=3)
arrays = st.builds(lambda shape, seed: floats(*shape, seed=seed), shapes, st.integers(0, 9)).map(np.asarray)
leaves = arrays | st.sampled_from([None, 3, "text"])


def trees(keys, *, lists=True):
    """Dicts of nested containers, empty ones among them."""

    def containers(children):
        dicts = st.dictionaries(keys, children, max_size=4)
        return dicts | st.lists(children, max_size=3) | st.tuples(children, children) if lists else dicts

    return st.dictionaries(keys, st.recursive(leaves, containers, max_leaves=10), min_size=1, max_size=4)

"""From each of the seven formats to each, judged by the target's own library."""

import itertools
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ckport
import judges
from ckport.testing import assert_same, checkpoints
from support import bits, floats

WEIGHTS = {
    "Dense_0": {"kernel": floats(4, 3).T, "bias": np.array([-0.0, np.nan, np.inf, 1e-45], np.float32)},
    "large": floats(300, 300),  # beyond the size that is copied on the calling thread
    "half": floats(5).astype(np.float16),
    "count": np.array(7, np.int32),
    "mask": np.array([True, False]),
}
TRAX = {"step": np.array(3), "weights": WEIGHTS, "slots": [floats(2)], "opt_params": {"rate": floats()}}


def arrays(tree):
    leaves = judges.flatten(tree).items()
    return {re.sub(r"[./]", " ", " ".join(path)): bits(leaf) for path, leaf in leaves if hasattr(leaf, "dtype")}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    found = {name: tmp_path_factory.mktemp(name) / f"in{suffix}" for name, suffix in judges.SUFFIXES.items()}
    for name, path in found.items():
        judges.save(name, TRAX if name == "trax" else WEIGHTS, path)
    return found


@pytest.mark.parametrize(("source", "target"), list(itertools.product(judges.SUFFIXES, repeat=2)))
def test_the_targets_library_finds_the_same_bits(sources, tmp_path, source, target):
    out = tmp_path / f"out{judges.SUFFIXES[target]}"
    report = ckport.convert(sources[source], out, dst_format=target)
    assert (report.source_format, report.format, report.verified) == (source, target, True)
    assert arrays(judges.load(target, out)) == arrays(TRAX if source == "trax" else WEIGHTS)


@pytest.mark.parametrize("name", judges.SUFFIXES)
@settings(max_examples=40)
@given(data=st.data())
def test_the_library_loads_any_tree(tmp_path, name, data):
    ckpt = data.draw(checkpoints(ckport.Registry().formats[name].plugin.holds))
    assume(len({tuple(map(str, path)) for path in ckpt}) == len(ckpt))  # the judge cannot tell the key 0 from "0"
    if name == "safetensors":  # the format has this dtype, but the library's torch loader does not
        assume(all(tensor.dtype != "float8_e8m0fnu" for tensor in ckpt.tensors.values()))
    out = Path(tempfile.mkdtemp(dir=tmp_path)) / f"out{judges.SUFFIXES[name]}"
    try:
        report = ckport.save(ckpt, out, format=name)
    except ckport.Error as error:
        assume(not re.search("would both|would become one|Rename it|holds nothing", str(error)))
        raise
    sep = judges.SEPARATORS.get(name)
    wanted = {tuple(map(str, path)): bits(tensor.numpy()) for path, tensor in ckpt.tensors.items()}
    wanted = {(sep.join(path),): value for path, value in wanted.items()} if sep else wanted
    found = {
        path: bits(leaf) for path, leaf in judges.flatten(judges.load(name, out)).items() if hasattr(leaf, "dtype")
    }
    assert found == wanted
    if name != "flax":
        assert not report.losses
        assert_same(ckport.open(out), ckpt)

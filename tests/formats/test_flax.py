import flax.serialization
import numpy as np

import ckport
from ckport_plugins.formats import msgpack
from support import floats

TREE = {"a": {"big": floats(100, 3), "tiny": np.zeros((), "int8")}, "list": [floats(40_000), 1j, {}], "step": 3}


def test_the_bytes_are_flaxs_own(tmp_path):
    ckport.save(TREE, tmp_path / "out.msgpack")
    assert (tmp_path / "out.msgpack").read_bytes() == flax.serialization.to_bytes(TREE)


def test_large_arrays_are_chunked_as_flax_does(tmp_path, monkeypatch):
    monkeypatch.setattr(msgpack, "_LARGEST_ARRAY", 512)
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 512)
    test_the_bytes_are_flaxs_own(tmp_path)

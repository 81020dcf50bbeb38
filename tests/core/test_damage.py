"""A cut or missing file gives an error that names it, or the right data; never other data."""

import json
import random
import re
import struct
import warnings

import numpy as np
import pytest

import ckport
from ckport import Error
from fuzz.strays import find_stray
from support import CORPUS, floats

CASES = sorted(file.parent.relative_to(CORPUS).as_posix() for file in CORPUS.glob("*/*/expected.json"))


def read(place, **options):
    """All that a user gets: the leaves, and the notes."""
    with warnings.catch_warnings(record=True, action="always") as caught, ckport.open(place, **options) as ckpt:
        leaves = {
            path: (str(leaf), leaf.data.read()) if path in ckpt.tensors else repr(leaf) for path, leaf in ckpt.items()
        }
    return leaves, {str(each.message) for each in caught}


def assert_unavoidable(whole, found, notes, file, *, is_missing):
    """Other data than before is right in a few cases, and in each only one other result is."""
    name, said = file.as_posix(), " ".join(notes)
    if shard := re.search(r"/trajectories/(.*\.pkl)$", name):
        # No index lists the shards of trajectories, and Trax too skips one that is cut.
        assert found == {path: leaf for path, leaf in whole.items() if path[0] != shard[1]}
        assert is_missing or f"{file} was skipped" in said
    elif is_missing and (array := re.search(r"v0\.6-zarr3-zeros/ckpt/([^/]+)/c(/|$)", name)):
        # This version of Orbax leaves out a chunk of zeros.
        described, content = whole[path := tuple(array[1].split("."))]
        assert found == whole | {path: (described, bytes(len(content)))}
        assert "count as zeros" in said
    elif is_missing and re.search(r"orbax-v0\.[45]-.*/_METADATA$", name):
        # The msgpack file was once all that there was, but it does not tell a Python number from an array.
        assert {path: as_number(leaf) for path, leaf in found.items()} == {p: as_number(x) for p, x in whole.items()}
        assert "Python numbers open as 0-d tensors" in said
    elif not is_missing and name.endswith(".eqx"):
        # Nothing says how many leaves there are, so a cut between two leaves a sound file.
        assert found == dict(list(whole.items())[: len(found)]) and len(found) < len(whole)
    else:
        pytest.fail(f"{file} was damaged, and other data came back. The notes: {said}")


def as_number(leaf):
    code = {"int64[]": "<q", "float64[]": "<d", "bool[]": "?"}.get(leaf[0])
    return repr(struct.unpack(code, leaf[1])[0]) if code else leaf


@pytest.mark.parametrize("name", CASES)
def test_a_cut_or_missing_file_is_never_misread(case, name, request):
    directory, chance = case(name), random.Random(name)
    source = json.loads((directory / "expected.json").read_text("utf-8"))["source"]
    source = directory / (source if isinstance(source, str) else source[0])
    # A run with a step missing is a sound run, so the step is named.
    with ckport.open(source) as ckpt:
        step = ckpt.metadata.step if source.is_dir() and len(ckport.steps(source)) > 1 else None
    whole, _ = read(source, step=step)
    files = [file for file in sorted(directory.rglob("*")) if file.is_file() and not file.name.startswith("expected")]
    thorough = request.config.getoption("--thorough")
    for file in files if thorough else chance.sample(files, min(len(files), 8)):
        content = file.read_bytes()
        cuts = {
            0,
            max(len(content) - 1, 0),
            *(chance.randrange(len(content) + 1) for _ in range(40 if thorough else 3)),
        }
        for length in [*sorted(cuts), None]:
            file.unlink() if length is None else file.write_bytes(content[:length])
            try:
                with warnings.catch_warnings(action="ignore"):
                    ckport.load(source, step=step)
                found, notes = read(source, step=step)
            except Error as error:
                assert str(directory) in str(error), (file, length)
                assert not find_stray(error, ["ckport_plugins"]), (file, length)
            else:
                if found != whole:
                    assert_unavoidable(whole, found, notes, file, is_missing=length is None)
        file.write_bytes(content)


@pytest.mark.parametrize("size", [10, 300_000])
@pytest.mark.parametrize("name", ["in.npz", "in.pt", "in.pkl.gz", "in.pkl.zst"])
def test_a_flipped_bit_fails_the_formats_own_checksum(tmp_path, name, size):
    ckport.save({"w": floats(size)}, tmp_path / name)
    content = bytearray((tmp_path / name).read_bytes())
    content[at + 5 if (at := content.find(floats(size).tobytes()[:16])) >= 0 else len(content) // 2] ^= 1
    (tmp_path / name).write_bytes(content)
    for transforms in ([], ["index 1"]):
        with pytest.raises(ckport.Damaged, match=name):
            ckport.convert(tmp_path / name, tmp_path / "out.safetensors", transforms=transforms, verify=False)
        with pytest.raises(ckport.Damaged, match=name):
            ckport.load(tmp_path / name, transforms=transforms)


def test_torchs_zero_checksums_mean_none(tmp_path):
    import torch

    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.arange(3)}, tmp_path / "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert np.array_equal(ckport.load(tmp_path / "in.pt")["w"], [0, 1, 2])

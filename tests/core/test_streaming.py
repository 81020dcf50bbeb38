"""What makes ckport fast and small, asserted without a clock: bytes read, modules imported and peak memory."""

import contextlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ckport
from ckport import Data, Tensor
from ckport._io import local
from judges import SUFFIXES
from support import CORPUS

FORMATS = [name for name in SUFFIXES if name != "trax"]
# /proc has this process's own peak, where getrusage would start from that of its parent.
MEASURED = """
import json, re, sys, ckport.cli
status = ckport.cli.main(sys.argv[1:])
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([status, peak, sorted({name.split(".")[0] for name in sys.modules})]))
"""
HEAVY = {"numpy", "ml_dtypes", "fsspec", "rich", "tensorstore", "torch", "jax", "flax", "tensorflow", "h5py", "yaml"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def measured(*words):
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *map(str, words)], capture_output=True, text=True, check=True
    )
    status, peak, modules = json.loads(done.stdout.splitlines()[-1])
    assert status == 0, done.stderr
    return peak, set(modules)


def sparse(path, *shape):
    """A safetensors file of one float32 tensor that takes no disk, and ends in 1.0."""
    size = 4 * int(np.prod(shape))
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}).encode()
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size - 4, os.SEEK_CUR)
        file.write(np.float32(1).tobytes())
    return path


@on_linux
@pytest.mark.parametrize("name", FORMATS)
def test_a_copy_in_and_out_is_small_and_imports_nothing_heavy(tmp_path, name):
    source, middle = sparse(tmp_path / "in", 8192, 8192), tmp_path / f"middle{SUFFIXES[name]}"
    for words in (
        ["convert", source, middle],
        ["convert", middle, tmp_path / "out.safetensors"],
        ["inspect", middle],
        ["diff", source, middle],
    ):
        peak, modules = measured(*words)
        assert peak < 64e6 and not modules & HEAVY, words


def test_a_file_that_is_what_its_suffix_says_imports_few_other_formats(tmp_path):
    code = "import sys, ckport; ckport.open(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, sparse(tmp_path / "a.safetensors", 2)], text=True)
    formats = {name.removeprefix("ckport_plugins.formats.") for name in modules.split()}
    assert "safetensors" in formats and not formats & {"torch", "orbax", "keras", "tensorflow", "gguf"}


def test_every_file_that_a_format_locates_has_a_name_that_it_registered():
    """Otherwise the format would not be asked about that file."""
    formats = ckport.Registry().formats.values()
    entries = [each for each in formats if each.refines is None and hasattr(each.plugin, "locate")]
    located = set()
    for file in filter(Path.is_file, CORPUS.rglob("*")):
        place, has_rivals = ckport.Location(file), any(each.has_suffix(file.name) for each in formats)
        for entry in entries:
            with contextlib.suppress(ckport.Error):
                whole = entry.plugin.locate(place)
                if whole is not None and (whole != place or has_rivals):
                    assert entry.has_part(file.name) or entry.has_suffix(file.name), (entry.name, file)
                    located.add(entry.name)
    assert located >= {"orbax", "torch-ranks", "deepspeed", "torch-dcp", "tensorflow"}


@on_linux
@pytest.mark.parametrize("transform", ["cast bfloat16", "transpose 1,0"])
def test_computing_transforms_stream_too(tmp_path, transform):
    peak, _ = measured("convert", sparse(tmp_path / "in", 8192, 8192), tmp_path / "out.pt", "-t", transform)
    assert peak < 160e6  # the tensor has 268 MB, and NumPy takes 30


@on_linux
def test_a_compressed_source_is_spooled_and_not_held(tmp_path):
    ckport.convert(sparse(tmp_path / "in", 4096, 8192), tmp_path / "in.pkl.gz", verify=False)
    assert measured("convert", tmp_path / "in.pkl.gz", tmp_path / "out.npz")[0] < 64e6


@pytest.mark.parametrize("name", FORMATS)
def test_a_subtree_of_one_percent_reads_under_two(tmp_path, monkeypatch, name):
    block, count, real = Data.of(bytes(2_000_000)), [], local._pread
    ckport.save({f"t{n}": Tensor("uint8", [block.size], block) for n in range(100)}, tmp_path / f"in{SUFFIXES[name]}")
    monkeypatch.setattr(local, "_pread", lambda fd, size, offset: count.append(size) or real(fd, size, offset))
    ckport.convert(tmp_path / f"in{SUFFIXES[name]}", tmp_path / "out.npy", transforms=["subtree t50"], verify=False)
    assert block.size <= sum(count) < 2 * block.size


@pytest.mark.parametrize("name", ["npz", "torch", "flax", "pickle"])
def test_a_tensor_beyond_4_gib_keeps_its_place_and_size(tmp_path, monkeypatch, name):
    def leave_holes(fd, chunk, offset, real=local._pwrite):
        return len(chunk) if chunk == zeros else real(fd, chunk, offset)

    zeros, count = bytes(1 << 19), (1 << 30) + 1
    monkeypatch.setattr(local, "_pwrite", leave_holes)
    monkeypatch.setattr(local._Writer, "reserve", lambda *_: None)
    content = Data.join([Data.of(zeros)] * (1 << 13) + [Data.of(np.float32(1).tobytes())])
    out = tmp_path / f"out{SUFFIXES[name]}"
    ckport.convert(
        sparse(tmp_path / "in", 1),
        out,
        verify=False,
        transforms=[
            lambda _: ckport.Checkpoint.from_tree({"w": Tensor("float32", [count], content), "after": np.int8([7])})
        ],
    )
    found = ckport.open(out)
    assert (found["w",].shape, found["after",].numpy().tolist()) == ((count,), [7])
    if name == "torch":
        import torch

        tree = torch.load(out, mmap=True)
        assert (tree["w"][-2:].tolist(), tree["after"].tolist()) == ([0, 1], [7])
    elif name == "npz":
        assert (
            np.load(out)["after"].tolist() == [7] and zipfile.ZipFile(out).getinfo("w.npy").file_size == 4 * count + 128
        )
    else:
        assert found["w",].data.read(4 * count - 8) == np.float32([0, 1]).tobytes()


@on_linux
@pytest.mark.parametrize("to", ["torch", "orbax compress=zstd"])
def test_a_smaller_budget_is_kept(tmp_path, to):
    words = ["-t", "transpose 1,0", "--to", to, "--memory", "90MB"]
    assert measured("convert", sparse(tmp_path / "in", 8192, 8192), tmp_path / "out", *words)[0] < 90e6


def test_a_budget_must_be_a_size(tmp_path, cli):
    result = cli("convert", sparse(tmp_path / "in", 1), tmp_path / "out.npz", "--memory", "plenty")
    assert result.status == 2 and "--memory plenty is not a size" in result.err

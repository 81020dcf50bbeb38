"""Files as people really have them give the same result as the clean case."""

import gzip
import json
import os
import shutil

import pytest

import ckport
from ckport import Error
from ckport.testing import assert_same
from support import CORPUS, floats

FILES = [
    "flax/v0.12-train-state/state.msgpack",
    "keras/keras3-archive/model.keras",
    "keras/keras2-model-h5/model.h5",
    "npz/compressed-layouts/arrays.npz",
    "npz/npy-single/array.npy",
    "pickle/py2-protocol0/state.pkl",
    "pickle/jax0.3-devicearray/state.pkl.gz",
    "safetensors/dtypes/model.safetensors",
    "tensorflow/tf1-v1-single-file/model.ckpt",
    "torch/legacy-views/model.pt",
    "torch/zip-state-dict/model.pt",
    "trax/v1.2-dict-shared-weights/model.pkl",
]
# Each directory, and parts of it that people name in its place.
DIRECTORIES = {
    "alf/sac-three-steps": ["ckpt-10-optimizer"],
    "apax/v0.14-trained/model": ["config.yaml"],
    "dopamine/dqn-prelinen/checkpoints": ["sentinel_checkpoint_complete.10", "add_count_ckpt.10.gz"],
    "flax/v0.3-steps-9-10/run": [],
    "orbax/v0.12-train-state/ckpt": ["_METADATA", "manifest.ocdbt"],
    "orbax/v0.1-placeholders/ckpt": ["checkpoint"],
    "orbax/v0.6-manager-prefix/run": [],
    "safetensors/hf-sharded": ["model-00002-of-00003.safetensors", "model.safetensors.index.json"],
    "tensorflow/tf2-manager": ["ckpt-10", "ckpt-10.index", "ckpt-10.data-00000-of-00001", "checkpoint"],
    "torch/dcp-two-ranks/checkpoint": [".metadata", "__1_0.distcp"],
    "torch/hf-sharded": ["pytorch_model-00001-of-00003.bin"],
    "trax/trajectories-nested/trajectories": [],
    "trax/v1.3-loop-shards/run": ["model.pkl.gz.shard0"],
    "trax/v1.4-loop-sidecars/run": ["model.weights.npy.gz", "model.opt_slots0.npy.gz"],
}


def assert_opens_like(place, clean):
    found, wanted = ckport.open(place), ckport.open(CORPUS / clean)
    assert found.metadata.format == wanted.metadata.format
    assert_same(found, wanted)


@pytest.mark.parametrize("clean", FILES)
@pytest.mark.parametrize(
    "name", ["no suffix", "MODEL.PT", "wrong.safetensors", "wrong.npz", "é [1] (copy)*?.tar", "copy.gz"]
)
def test_a_files_name_does_not_matter(tmp_path, clean, name):
    content = (CORPUS / clean).read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    (tmp_path / name).chmod(0o444)
    assert_opens_like(tmp_path / name, clean)


@pytest.mark.parametrize("clean", DIRECTORIES)
def test_a_directory_opens_through_links_and_litter_and_by_its_parts(tmp_path, monkeypatch, clean):
    messy = shutil.copytree(CORPUS / clean, tmp_path / "é [1]* run")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate([file for file in messy.rglob("*") if file.is_file()]):
        blob = file.rename(tmp_path / f"blobs/{number}")  # as in the Hugging Face cache
        file.symlink_to(os.path.relpath(blob, file.parent))
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7")
        file.with_name(".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(messy)
    for place in [f"~/{messy.name}/", ".", f"../{messy.name}", f"file://{messy}", *DIRECTORIES[clean]]:
        assert_opens_like(place, clean)


def test_an_upper_case_suffix_names_the_format(tmp_path):
    assert ckport.save({"w": floats(1)}, tmp_path / "OUT.NPZ").format == "npz"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_has_saved_opens(case, encoding):
    index = case("safetensors/hf-sharded") / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()), indent="\t"), encoding, newline="\r\n")
    assert_opens_like(index.parent, "safetensors/hf-sharded")


IMPOSTORS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "HTML": b"\n<!DOCTYPE html>\n<html><body>404</body></html>",
}


@pytest.mark.parametrize("what", IMPOSTORS)
def test_what_is_no_checkpoint_is_named_for_what_it_is(case, what):
    shard = case("safetensors/hf-sharded") / "model-00002-of-00003.safetensors"
    for file in (shard, shard.with_name("other.pt")):
        file.write_bytes(IMPOSTORS[what])
        for format in (None, "safetensors"):
            with pytest.raises(Error, match=what) as raised:
                ckport.open(file, format=format)
            assert file.name in str(raised.value)

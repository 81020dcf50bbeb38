"""What is fuzzed. An input's first byte picks a file of a real checkpoint, and the rest becomes that file's content.

The checkpoint is then opened and read whole. The one outcome allowed beside success is a deliberate `ckport.Error`:
neither a `Bug`, nor an error or a note that stands for a stray exception.
"""

import contextlib
import shutil
import sys
import tarfile
import warnings
from pathlib import Path

import google_crc32c
import numpy as np
import zstandard

import ckport
from ckport._contract import specs
from ckport._ir import data
from ckport_plugins.commands.migrate import manifest
from ckport_plugins.formats.tensorflow import table
from fuzz.strays import OURS, find_stray

TESTS = Path(__file__).resolve().parent.parent

# Globs for the files to vary, each with how many levels above it the checkpoint is.
TARGETS = {
    "pickle": {"corpus/pickle/*/*.pkl": 0, "corpus/trax/v1.0*/model.pkl": 0, "stored/*.pkl": 0, "fuzz/seeds/*.pkl": 0},
    "torch": {
        "corpus/torch/legacy-[prv]*/model.p*": 0,
        "corpus/torch/zip-[bdmqs]*/model.pt": 0,
        "fuzz/seeds/*.pt": 0,
        "corpus/torch/torchscript/model.pt": 0,
        "corpus/torch/dcp*/*/.metadata": 1,
    },
    "joblib": {
        "corpus/containers/joblib-*/*.joblib": 0,
        "formats/pickles/joblib-1*.pkl": 0,
        "fuzz/seeds/*.joblib": 0,
    },
    "torch-forms": {
        "fuzz/seeds/*.pth": 0,
        "fuzz/seeds/*.package": 0,
        "fuzz/seeds/*.pt2": 0,
        "formats/pickles/*.pt2": 0,
        "formats/pickles/script-1.1.pt": 0,
    },
    "models": {"formats/pickles/[cns]*.pkl": 0, "formats/pickles/joblib-0*.pkl": 0, "fuzz/seeds/objects-5.pkl": 0},
    "ranks": {
        "corpus/ranks/fsdp*/checkpoint/*rank_1.pt": 1,
        "corpus/ranks/zero[23]/checkpoint/*/*rank_00_model_states.pt": 1,
        "corpus/ranks/zero[23]/checkpoint/*/*rank_0_*optim_states.pt": 1,
        "corpus/ranks/zero2/checkpoint/latest": 1,
        "corpus/ranks/dcp-no-collectives/checkpoint/__1.metadata": 1,
        "corpus/ranks/dcp-safetensors/checkpoint/.metadata": 1,
        "corpus/ranks/dcp-safetensors/checkpoint/__1_0.distcp": 1,
        "corpus/ranks/dcp-hf-shards/checkpoint/shard-00002-*": 1,
    },
    "msgpack": {"corpus/flax/*/*.msgpack": 0, "corpus/orbax/v0.[012]-[amp]*/ckpt/checkpoint": 1},
    "numpy": {"corpus/npz/[bcnp]*/*.np[yz]": 0, "stored/*.npz": 0, "fuzz/seeds/*.npy": 0},
    "equinox": {"corpus/containers/equinox-*/*.eqx": 0, "fuzz/seeds/*.eqx": 0},
    "t5x-and-gda": {"fuzz/seeds/t5x/checkpoint": 1, "corpus/ranks/flax-gda/run/checkpoint_7": 1},
    "safetensors": {
        "corpus/safetensors/[dem]*/*.safetensors": 0,
        "corpus/safetensors/*/*.index.json": 1,
        "stored/record-1.orbax/ckport.json": 1,
    },
    "orbax": {
        "corpus/orbax/v0.12-[sz]*/ckpt/manifest.ocdbt": 1,
        "corpus/orbax/v0.12-[sz]*/ckpt/d/*": 2,
        "corpus/orbax/v0.12-scalars*/ckpt/_METADATA": 1,
        "corpus/orbax/v0.4-sharded*/ckpt/both/.zarray": 2,
        "corpus/orbax/v0.6-zarr3*/ckpt/*kernel/zarr.json": 2,
        "corpus/orbax/v0.6-zarr3*/ckpt/*kernel/c/0/0": 4,
    },
    "tensorflow": {"corpus/tensorflow/tf[12]-[dp]*/*.index": 1, "corpus/tensorflow/tf1-v1*/model.ckpt": 0},
    "graph": {"fuzz/seeds/frozen.pb": 0},
    "keras": {"corpus/keras/keras[23]-weights-h5/*.h*5": 0, "corpus/keras/keras3-archive/*.keras": 0},
    "keras-index": {"formats/pieces/keras/*.json": 1},
    "gguf": {"corpus/quantized/gguf-q4_0/*.gguf": 0, "corpus/containers/gguf-floats/*.gguf": 0},
    "onnx": {"corpus/containers/onnx-raw-data/*.onnx": 0, "fuzz/seeds/*.onnx": 0},
    "archives": {"fuzz/seeds/*.tar": 0, "fuzz/seeds/*.zip": 0, "fuzz/seeds/*.nested": 0},
    "map": {"fuzz/seeds/*.map": 0},
    "text": {"stored/**/ckport.toml": 0},
}
_OPTIONS = {"archives": "nested=true", "models": "names=model nested=true"}
_MAPPED = {
    "embed.weight": np.ones((5, 4), "f4"),
    **{f"h.{layer}.{part}.weight": np.ones((4, 4), "f4") for layer in range(3) for part in "qkv"},
    **{f"h.{layer}.norm.weight": np.ones(4, "f4") for layer in range(3)},
    "head.0.bias": np.ones(2, "f4"),
    "step": 3,
}
_OCDBT = (b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde")


class _Anything(int):
    def __eq__(self, other):
        return True

    def __ne__(self, other):
        return False


def pass_checksums(patch):
    """A checksum would stop nearly every input before the parser behind it."""
    patch(data.Checked, "_judge", lambda self, crc: None)
    patch(tarfile, "calc_chksums", lambda header: (_Anything(),))
    patch(table, "masked", lambda crc: _Anything())


def _unpacked(content):
    """An OCDBT manifest with its body in the clear, since no mutation survives zstd."""
    if content[:4] != _OCDBT[0] or content[13] != 1:
        return content
    return content[:13] + b"\0" + zstandard.ZstdDecompressor().decompressobj().decompress(content[14:-4]) + bytes(4)


def _sealed(content):
    if content[:4] not in _OCDBT or len(content) < 18:
        return content
    body = content[:4] + len(content).to_bytes(8, "little") + content[12:-4]
    return body + google_crc32c.value(body).to_bytes(4, "little")


def opens(read, packages=OURS):
    """Whether `read()` succeeds. It fails the test unless its error, and each of its notes, is deliberate."""
    handled = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda *_: handled.append(sys.exception())
        try:
            read()
            refusal = None
        except ckport.Error as error:
            refusal = error
    for error in (refusal, *handled):
        if stray := find_stray(error, packages):
            raise AssertionError(f"a stray {stray!r}") from stray
    return refusal is None


class Target:
    def __init__(self, name, scratch):
        self.name, self.places = name, []
        for pattern, levels in TARGETS[name].items():
            files = sorted(TESTS.glob(pattern))
            assert files, pattern
            for file in files:
                top = file.parents[levels - 1] if levels else file
                copy = Path(scratch, str(len(self.places)), top.name)
                copy.parent.mkdir()
                (shutil.copytree if levels else shutil.copy)(top, copy)
                self.places.append((copy / file.relative_to(top), copy))
        self.seeds = [bytes([n]) + _unpacked(file.read_bytes()) for n, (file, _) in enumerate(self.places)]

    def __call__(self, given):
        """Whether the input opened."""
        file, checkpoint = self.places[given[0] % len(self.places) if given else 0]
        file.write_bytes(_sealed(given[1:]))
        read = {"text": self._text, "map": self._map}.get(self.name, self._read)
        return opens(lambda: read(checkpoint))

    def _read(self, checkpoint):
        with ckport.open(checkpoint, format=_OPTIONS.get(self.name)) as ckpt:
            ckpt.to_tree()
            for tensor in ckpt.tensors.values():
                if tensor.nbytes < 1 << 22:  # a larger one is legal, and only slow
                    tensor.data.read()

    def _map(self, file):
        forward = f"map '{file}'"
        ckport.load(_MAPPED, transforms=[forward, f"{forward} reverse=true"])

    def _text(self, file):
        for line in file.read_text(errors="replace").splitlines()[:8]:
            ckport.Pattern(line).matches(ckport.parse_path(line[:12]))  # the cost of many stars is the user's own
            with contextlib.suppress(ckport.Error):
                specs.split_spec(line)
        manifest.Manifest.read(str(file))

"""Files made to run code, reach outside the checkpoint, or exhaust the machine."""

import gzip
import io
import json
import os
import pickle
import pickletools
import subprocess
import sys
import tracemalloc
import zipfile

import msgpack
import numpy as np
import pytest

import ckport
from ckport import Error, Kind, Node
from support import floats

# Every opcode that names or calls something, each aimed at the module `bait`, which leaves a mark when imported.
CALLS = {
    "GLOBAL REDUCE": b"cbait\nbite\n)R",
    "STACK_GLOBAL": b"\x8c\x04bait\x8c\x04bite\x93)R",
    "INST": b"(ibait\nbite\n",
    "OBJ": b"(cbait\nbite\no",
    "NEWOBJ": b"cbait\nbite\n)\x81",
    "NEWOBJ_EX": b"cbait\nbite\n)}\x92",
    "BUILD": b"cbait\nbite\n)R}X\x0c\0\0\0__setstate__cbait\nbite\nsb",
    "APPEND SETITEM": b"cbait\nbite\n)RK\x01aK\x01K\x02s",
    "EXT": b"\x82\x01)R",
    "eval": b"cbuiltins\neval\nX\x12\0\0\0__import__('bait')\x85R",
    "system": b"cos\nsystem\nX\x0a\0\0\0touch mark\x85R",
    "codec": b"c_codecs\nencode\nX\x01\0\0\0aX\x04\0\0\0bait\x86R",
    "reconstructor": b"ccopy_reg\n_reconstructor\ncbait\nbite\ncbait\nbite\nN\x87R",
    "dtype": b"cnumpy\ndtype\ncbait\nbite\n\x85R",
    "nested": b"ctorch.storage\n_load_from_bytes\nC\x0ecbait\nbite\n)R.\x85R",
    "subclass": b"ctorch._tensor\n_rebuild_from_type_v2\n(cbait\nbite\ncbait\nbite\n)NtR",
    "jax": b"cjax._src.array\n_reconstruct_array\n(cbait\nbite\n)NNtR",
    "PERSID": b"Pbait\n",
}

AUDITED = """
import pathlib, sys, ckport
events = []
def audit(event, args):
    if event.startswith(("pickle.", "os.system", "os.exec", "os.posix_spawn", "subprocess.", "socket.")):
        events.append(event)
    if event in ("import", "compile") and "bait" in str(args[0]):
        events.append(event)
sys.addaudithook(audit)
converted = 0
for place in sorted(pathlib.Path("files").iterdir()):
    try:
        ckport.convert(place, f"out/{place.name}.pkl")
        converted += 1
    except ckport.Error:
        pass
print(converted, events)
if not events:
    import pickle
    pickle.loads(b"cbait\\nbite\\n.")
    print(sorted(set(events)))
"""


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def containers(call):
    body = b"\x80\x02}X\x01\0\0\0x" + call + b"s."
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "|O", "fortran_order": False, "shape": ()})
    stream = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
    yield from (body, gzip.compress(body), buffer.getvalue() + body, zipped({"a.npy": buffer.getvalue() + body}))
    yield from (zipped({"r/data.pkl": body, "r/version": "3"}), stream + body + pickle.dumps([], 2))


def test_no_opcode_in_any_container_imports_or_calls(tmp_path):
    (tmp_path / "bait.py").write_text("bite = 1")
    (tmp_path / "files").mkdir()
    for number, content in enumerate(each for call in CALLS.values() for each in containers(call)):
        (tmp_path / f"files/f{number}").write_bytes(content)
    done = subprocess.run([sys.executable, "-c", AUDITED], cwd=tmp_path, capture_output=True, text=True, check=True)
    ours, control = done.stdout.splitlines()
    assert ours.endswith(" []") and int(ours.split()[0]) > 60
    assert "pickle.find_class" in control  # the hook does see a real unpickler
    assert not (tmp_path / "mark").exists()
    for file in (tmp_path / "out").iterdir():  # and nothing is passed on
        named = {arg for opcode, arg, _ in pickletools.genops(file.read_bytes()) if opcode.name == "GLOBAL"}
        assert named <= {"numpy ndarray", "numpy dtype"}


@pytest.mark.parametrize("suffix", ["pkl", "pt"])
@pytest.mark.parametrize(
    "kind", [Kind("dict", "os.system"), Kind("object", "_codecs.encode"), Kind("namedtuple", "builtins.eval", ("a",))]
)
def test_a_record_cannot_make_a_writer_name_a_function(tmp_path, kind, suffix):
    ckport.save(Node(kind, {"a": "1"}), tmp_path / "in.safetensors")
    assert ckport.convert(tmp_path / "in.safetensors", tmp_path / f"out.{suffix}").losses
    assert b"c" + kind.name.replace(".", "\n").encode() not in (tmp_path / f"out.{suffix}").read_bytes()


@pytest.mark.parametrize(
    "name",
    [
        "../secret.safetensors",
        "{}/secret.safetensors",
        "a/../../secret.safetensors",
        "..\\secret",
        "file://{}/secret.safetensors",
        "memory://secret",
    ],
)
def test_an_index_cannot_name_a_shard_outside(tmp_path, name):
    ckport.save({"w": floats(1)}, tmp_path / "secret.safetensors")
    (tmp_path / "model/a").mkdir(parents=True)
    (tmp_path / "model/model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"w": name.format(tmp_path)}})
    )
    with pytest.raises(Error, match="leads outside"):
        ckport.open(tmp_path / "model")


@pytest.mark.parametrize("key", ["../escaped", "{}/escaped"])
def test_a_key_cannot_make_a_writer_leave_its_directory(tmp_path, key):
    key = key.format(tmp_path)
    trajectory = {"_time_steps": [{"action": 1}]}
    for format, tree in [
        ("orbax", {key: floats(1)}),
        ("dopamine step=1", {"replay": {key: floats(1)}}),
        ("trax-trajectories", {key: [trajectory]}),
    ]:
        with pytest.raises(Error):
            ckport.save(tree, tmp_path / "out", format=format)
    assert not os.listdir(tmp_path)


def test_a_planted_journal_moves_nothing(tmp_path):
    (stage := tmp_path / "run/.ckport-1-abc/new").mkdir(parents=True)
    (stage.parent / "forward").touch()
    (stage.parent / "victim").write_text("planted")
    (stage.parent / "journal").write_text(json.dumps({"version": 1, "incoming": ["../victim"], "outgoing": []}))
    with pytest.raises(Error, match=r"\.ckport-1-abc"):
        ckport.save({}, tmp_path / "run/out.pkl")
    assert not (tmp_path / "victim").exists()


def laughs():
    tree = [0]
    for _ in range(60):
        tree = [tree, tree]
    return pickle.dumps(tree)


def broadcast():
    import torch

    torch.save(torch.zeros(1).expand(1 << 20, 1 << 20), buffer := io.BytesIO())
    return buffer.getvalue()


def wide_json():
    header = b'{"a":[' + b"[]," * 10_000_000 + b"[]]}"
    return len(header).to_bytes(8, "little") + header


def zeros():
    import zstandard

    return zstandard.compress(bytes(1 << 28))


BOMBS = {
    "HEADER": [lambda: (150_000_000).to_bytes(8, "little") + b"{"],
    "DEPTH": [
        lambda: b"\x81\xa1a" * 100_000,
        lambda: b"\x80\x02" + b"]" * 50_000 + b"a" * 49_999 + b".",
        lambda: zipped({"a/" * 150 + "b.npy": b""}),
    ],
    "LEAVES": [wide_json, lambda: msgpack.packb({"a": [0] * 3_000_000}), lambda: b"\x80\x02(" + b"N" * 3_000_000],
    "SHARING": [laughs],
    "INFLATION": [zeros],
    "BROADCAST": [broadcast],
}


@pytest.mark.parametrize(("limit", "make"), [(limit, make) for limit, makers in BOMBS.items() for make in makers])
def test_a_bomb_is_refused_in_bounded_memory(tmp_path, limit, make):
    (tmp_path / "bomb").write_bytes(make())
    if limit == "HEADER":
        os.truncate(tmp_path / "bomb", 200_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(Error, match=f"bomb.*CKPORT_MAX_{limit}"):
            ckport.convert(tmp_path / "bomb", tmp_path / "out.pkl")
        assert tracemalloc.get_traced_memory()[1] < 250e6
    finally:
        tracemalloc.stop()


def test_a_huge_archive_of_something_else_is_not_unpacked_to_find_that_out(tmp_path):
    (tmp_path / "in.pkl.gz").write_bytes(gzip.compress(bytes(1 << 24)) * 50 + b"never reached")
    with pytest.raises(Error, match="no other format knows it"):
        ckport.open(tmp_path / "in.pkl.gz")


def test_a_limit_can_be_moved(tmp_path, monkeypatch):
    tree = 0
    for _ in range(120):
        tree = [tree]
    (tmp_path / "deep.pkl").write_bytes(pickle.dumps(tree))
    with pytest.raises(Error, match="CKPORT_MAX_DEPTH"):
        ckport.load(tmp_path / "deep.pkl")
    monkeypatch.setenv("CKPORT_MAX_DEPTH", "150")
    assert ckport.load(tmp_path / "deep.pkl") == tree

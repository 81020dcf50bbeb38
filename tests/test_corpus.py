"""Every corpus case opens as its own library loaded it, directly and after a trip through each format."""

import json
import os
from collections import Counter

import pytest

from support import CORPUS

# expected-NAME.json is what these arguments must give.
ARGUMENTS = {
    "": [],
    "bfloat16": ["--from", "npz void=bfloat16"],
    "convert-optimizer": ["-t", "pre-linen optimizer", "-t", "subtree optimizer"],
    "convert_pre_linen": ["-t", "pre-linen"],
    "energy-grad-model": ["-t", "energy-grad-model", "-t", "subtree model/params"],
    "energy-model": ["-t", "subtree model/params", "-t", "energy-model"],
    "fcp": ["-t", "subtree checkpoints", "-t", "merge-axes 1 2"],
    "legacy": ["-t", "alf-legacy"],
    "linen-variables": ["-t", "linen-variables"],
    "params": ["-t", "subtree model/params"],
    "replay": ["--from", "dopamine replay=true", "-t", "subtree replay"],
    "step2": [],
    "step10": [],
    "unbundle": ["-t", "dopamine-linen", "-t", "select online_params target_params"],
    "world": [],
}
WITHOUT_A_RECORD = {"msgpack"}
COMMON_DTYPES = {"bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint32"}


def commands(kind, source):
    if kind == "stack":
        return [[source[0], "-t", f"stack {' '.join(source[1:])}", "-t", "subtree model/params"]]
    if kind == "transplant":
        weights = "flat_weights" if source[0].endswith(".gz") else "0/0"
        return [[source[1], "-t", f"transplant into={source[0]}", "-t", f"subtree {weights}"]]
    sources = [source] if isinstance(source, str) else source
    return [[each, *ARGUMENTS[kind]] for each in sources] if kind in ARGUMENTS else []


def checks():
    for file in sorted(CORPUS.glob("*/*/expected*.json")):
        kind = file.stem.removeprefix("expected").removeprefix("-")
        if kind or not (file.parent / "expected-stack.json").exists():
            expected = json.loads(file.read_text(encoding="utf-8"))
            for words in commands(kind, expected["source"]):
                name = f"{file.parent.relative_to(CORPUS).as_posix()}:{kind or words[0]}"
                yield pytest.param(file.parent, words, expected, id=name)


CHECKS = list(checks())


def name(item):
    return "/".join(map(str, item["path"] if isinstance(item, dict) else item))


def assert_shows(cli, words, expected, *, values=True):
    status, out, err = cli("inspect", *words, "--json", "--hash")
    assert status == 0, err
    found = json.loads(out)
    wanted, got = (
        Counter((name(t), t["dtype"], tuple(t["shape"]), t["sha256"]) for t in tree["tensors"])
        for tree in (expected, found)
    )
    objects = tuple(f"{name(each)}/" for each in expected["objects"])  # these may show more fields
    assert not wanted - got
    assert not [path for path, *_ in got - wanted if not f"{path}/".startswith(objects)]
    if values:
        wanted, got = ({(name(s), repr(s["value"])) for s in tree["scalars"]} for tree in (expected, found))
        assert wanted <= got
        assert set(map(name, expected["empty"])) <= set(map(name, found["empty"]))


def test_no_check_is_overlooked():
    assert len(CHECKS) == 185


@pytest.mark.parametrize(("directory", "words", "expected"), CHECKS)
def test_opens_as_its_library_loaded_it(cli, monkeypatch, directory, words, expected):
    monkeypatch.chdir(directory)
    assert_shows(cli, words, expected)


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "msgpack", "pt", "pkl", "orbax"])
@pytest.mark.parametrize(("directory", "words", "expected"), CHECKS)
def test_comes_back_from_another_format(cli, monkeypatch, tmp_path, directory, words, expected, suffix):
    monkeypatch.chdir(directory)
    status, _, err = cli("convert", words[0], tmp_path / f"out.{suffix}", *words[1:])
    if status == 0:
        assert_shows(cli, [tmp_path / f"out.{suffix}"], expected, values=suffix not in WITHOUT_A_RECORD)
        return
    # A format may refuse only what its own loader could not give back.
    rare = {tensor["dtype"] for tensor in expected["tensors"]} - COMMON_DTYPES
    hollow = {str(tensor["path"][-1]) for tensor in expected["tensors"] if suffix == "orbax" and 0 in tensor["shape"]}
    assert any(word in err for word in rare | hollow), err
    assert (status, os.listdir(tmp_path)) == (2, [])

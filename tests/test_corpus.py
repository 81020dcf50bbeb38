"""Every corpus case opens as its own library loaded it, directly and after a trip through each format."""

import json
import os
import re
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
    "float32": ["-t", "dequantize float32"],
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
NUMBERS = r"bool|u?int(8|16|32|64)|float(16|32|64)|complex64"
TORCH_FLOAT8 = r"float8_(e4m3fn|e4m3fnuz|e5m2|e5m2fnuz|e8m0fnu)"
ML_DTYPES = r"bfloat16|float[468]_\w+|u?int[24]"
# The dtypes that each format's own loader gives back.
HOLDS = {
    "safetensors": rf"{NUMBERS}|bfloat16|{TORCH_FLOAT8}",
    "npz": rf"{NUMBERS}|complex128|(void|bytes|str)\d*|(datetime|timedelta)64.*",
    "msgpack": rf"{NUMBERS}|complex128|{ML_DTYPES}",
    "pt": rf"{NUMBERS}|complex(32|128)|bfloat16|{TORCH_FLOAT8}",
    "pkl": r".*",
    "orbax": rf"{NUMBERS}|complex128|{ML_DTYPES}",
}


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
    assert len(CHECKS) == 219


@pytest.mark.parametrize(("directory", "words", "expected"), CHECKS)
def test_opens_as_its_library_loaded_it(cli, monkeypatch, directory, words, expected):
    monkeypatch.chdir(directory)
    assert_shows(cli, words, expected)


def obstacles(tensors, suffix):
    """What a refusal may give as its reason: a dtype that the format lacks, or a tensor that Orbax would not save."""
    lacking = {tensor["dtype"] for tensor in tensors if not re.fullmatch(HOLDS[suffix], tensor["dtype"])}
    return lacking | {name(tensor) for tensor in tensors if suffix == "orbax" and 0 in tensor["shape"]}


@pytest.mark.parametrize("suffix", HOLDS)
@pytest.mark.parametrize(("directory", "words", "expected"), CHECKS)
def test_comes_back_from_another_format(cli, monkeypatch, tmp_path, directory, words, expected, suffix):
    monkeypatch.chdir(directory)
    status, _, err = cli("convert", words[0], tmp_path / f"out.{suffix}", *words[1:])
    if reasons := obstacles(expected["tensors"], suffix):
        assert (status, os.listdir(tmp_path)) == (2, [])
        assert any(re.search(rf"\b{re.escape(reason)}(?!\w)", err) for reason in reasons), err
        assert "bug" not in err
    else:
        assert status == 0, err
        assert_shows(cli, [tmp_path / f"out.{suffix}"], expected, values=suffix not in WITHOUT_A_RECORD)

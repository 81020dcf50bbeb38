import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import ckport
from support import CORPUS, floats

BLOCKS = {"blocks": [{"w": floats(2, 3, seed=seed)} for seed in range(12)], "epoch": 3, "loss": float("nan"), "e": {}}


@pytest.fixture
def source(tmp_path):
    ckport.save(BLOCKS, tmp_path / "in.pkl")
    return tmp_path / "in.pkl"


def test_inspect_folds_repeats_and_gives_totals(cli, source):
    lines = [" ".join(line.split()) for line in cli("inspect", source).out.splitlines()]
    assert lines[1:] == [
        *("blocks/", "{0..11}/", "w float32[2, 3] 24 B", "epoch 3", "loss nan", "e empty dict"),
        "12 tensors, 72 elements, 288 B",
    ]
    assert cli("inspect", source, "--all").out.count("float32") == 12


def test_inspect_prints_strict_json(cli, source):
    found = json.loads(cli("inspect", source, "--json").out, parse_constant=pytest.fail)
    assert found["tensors"][1] == {"path": ["blocks", 1, "w"], "dtype": "float32", "shape": [2, 3]}
    assert found["scalars"] == [{"path": ["epoch"], "value": 3}, {"path": ["loss"], "value": "nan"}]
    assert (found["format"], found["step"], found["empty"]) == ("pickle", None, [["e"]])


def test_a_dry_run_shows_what_each_path_becomes_and_writes_nothing(cli, source, tmp_path):
    transforms = ["-t", "select blocks/1 blocks/2", "-t", "cast bfloat16"]
    out = cli("convert", source, tmp_path / "new/out.safetensors", *transforms, "--dry-run").out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "blocks/1/w -> blocks.1.w bfloat16[2, 3]" in lines
    assert "blocks/0/w -> (dropped) float32[2, 3]" in lines
    assert os.listdir(tmp_path) == ["in.pkl"]


def test_convert_reports_as_json(cli, source, tmp_path):
    report = json.loads(cli("convert", source, tmp_path / "out.pt", "--json").out)
    facts = {"format": "torch", "tensors": 12, "bytes": 288, "verified": True, "files": ["out.pt"], "losses": []}
    assert report.items() >= facts.items()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"just some words", "no format knows"),
        ((CORPUS / "torch/zip-state-dict/model.pt").read_bytes()[:900], "cut short"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.ckpt").write_bytes(content)
    status, out, err = cli("convert", tmp_path / "bad.ckpt", tmp_path / "new/out.npz")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "bad.ckpt" in err and cause in err
    assert not (tmp_path / "new").exists()
    assert "Traceback" in cli("convert", tmp_path / "bad.ckpt", tmp_path / "out.npz", "--debug").err


def test_a_destination_needs_a_format_and_force(cli, source, tmp_path):
    assert "--to pickle" in cli("convert", source, tmp_path / "out").err
    assert "can only be read" in cli("convert", source, tmp_path / "out", "--to", "onnx").err
    assert "--force" in cli("convert", source, source).err
    assert cli("convert", source, source, "--force", "-t", "select epoch").status == 0
    assert ckport.load(source) == {"epoch": 3}


def test_control_characters_in_keys_never_reach_the_terminal(cli, tmp_path):
    ckport.save({"\x1b]0;x\x07\n\u202e": {"w": floats(1), "s": "\x1b[2J"}}, tmp_path / "in.pkl")
    for words in (["inspect"], ["inspect", "-t", "subtree x"], ["convert", tmp_path / "o.npz", "--dry-run"]):
        _, out, err = cli(words[0], tmp_path / "in.pkl", *words[1:])
        assert r"\x1b]0;x\x07\n\u202e" in out + err
        assert (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize("on_terminal", [True, False])
def test_progress_shows_on_a_terminal_and_not_in_a_pipe(tmp_path, on_terminal):
    ckport.save({"w": np.zeros(1 << 20)}, tmp_path / "in.npz")
    script = "import ckport.cli, ckport._engine.progress as t; t._PATIENCE = 0; raise SystemExit(ckport.cli.main())"
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    words = [sys.executable, "-c", script, "convert", "in.npz", "out.pt"]
    subprocess.run(words, cwd=tmp_path, stderr=writer, check=True, env=os.environ | {"TERM": "xterm"})
    os.write(writer, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(reader, 1 << 16)
    assert b"Verifying" in shown if on_terminal else shown == b"end"


def test_every_builtin_explains_itself_with_an_example(cli):
    registry = ckport.Registry()
    listing = cli("plugins").out
    for name in [*registry.formats, *registry.transforms]:
        assert f"  {name} " in listing
        assert "Example" in cli("plugins", name).out, name
    assert "[shard=SIZE]" in cli("plugins", "safetensors").out
    assert "Did you mean 'safetensors'" in cli("plugins", "safetensor").err

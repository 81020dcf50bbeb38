"""The library speaks of arguments, and only the command line of flags."""

import ast
import re

import pytest

import ckport
from support import ROOT, floats

FLAG = re.compile(r"(?<![\w-])(--(?!upgrade)[a-z]{2,}|-t)\b")  # pip's --upgrade is no flag of ours
COMMAND_LINE = ("ckport/cli/", "ckport/_contract/commands.py", "ckport_plugins/commands/")


def flags_in(source):
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [text for text in texts if isinstance(text, str) and FLAG.search(text)]


def test_no_text_outside_the_command_line_names_a_flag():
    assert flags_in('"Example: -t x"\nnote(f"{x}: pass --from y")') == [": pass --from y"]
    files = [*(ROOT / "core/ckport").rglob("*.py"), *(ROOT / "plugins/ckport_plugins").rglob("*.py")]
    library = [file for file in files if not any(part in file.as_posix() for part in COMMAND_LINE)]
    assert {file.name: found for file in library if (found := flags_in(file.read_text("utf-8")))} == {}


def test_a_plugins_remedy_is_spelt_for_whoever_asked(tmp_path, cli):
    ckport.save({"w": floats(1)}, tmp_path / "in.npz")
    with pytest.raises(ckport.Error) as raised:
        ckport.convert(tmp_path / "in.npz", tmp_path / "out.npy")
    assert raised.value.remedy == "Take one out with transforms='subtree PATH', or write an npz."
    assert "with -t 'subtree PATH', or" in cli("convert", tmp_path / "in.npz", tmp_path / "out.npy").err

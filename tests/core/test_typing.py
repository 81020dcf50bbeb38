"""mypy helps the author of a plugin."""

import re
import subprocess
import sys

import pytest

from support import ROOT, blocks

HEAD = """
from collections.abc import Iterable
from typing_extensions import override
import ckport
from ckport import Checkpoint, Context, Location

class Mine(ckport.Format):
    @override
    def read(self, source: Location, context: Context, *, level: int = 0) -> Checkpoint:
        return Checkpoint({})
"""
SOUND = """
    holds = ckport.Holds(record=True)

    @override
    def sniff(self, source: Location, base: Checkpoint) -> bool: return True
    @override
    def write(self, ckpt: Checkpoint, place: Location, step: int, *, indent: int = 0) -> None: pass
    def steps(self, directory: Location) -> Iterable[ckport.Step]: return []

layout: ckport.RunLayout = Mine()
"""
TUTORIAL = ["blob", "clip", "shelf"]
#: What each mistake adds to the class, and the code of mypy's error.
MISTAKES = {
    "misspelt": ("    @override\n    def snif(self, source: Location) -> bool: return True", "misc"),
    "swapped": ("    def write(self, target: Location, ckpt: Checkpoint) -> None: pass", "override"),
    "too_few": ("    def write(self, ckpt: Checkpoint) -> None: pass", "override"),
    "wrong_result": ("    def sniff(self, source: Location) -> str: return 'yes'", "override"),
    "no_result": ("    def prepare(self, ckpt: Checkpoint, target: Location) -> None: pass", "override"),
    "wrong_holds": ("    holds = {'record': True}", "assignment"),
    "no_read": ("class Other(ckport.Format): pass\nOther()", "abstract"),
    "wrong_steps": ("    def steps(self, it: Location) -> int: return 0\nx: ckport.RunLayout = Mine()", "assignment"),
}


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """The codes of mypy's errors in each module, from one run."""
    home = tmp_path_factory.mktemp("typing")
    modules = {"sound": SOUND} | {name: code for name, (code, _) in MISTAKES.items()}
    modules = {name: f"{HEAD}{code}\n" for name, code in modules.items()}
    modules |= zip(TUTORIAL, blocks("docs/plugins.md", "python"), strict=False)
    for name, code in modules.items():
        (home / f"{name}.py").write_text(code, "utf-8")
    words = [sys.executable, "-m", "mypy", "--cache-dir", home / "cache", *home.glob("*.py")]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return {name: set(re.findall(rf"\b{name}\.py:\d+: error: .*\[([\w-]+)\]", done.stdout)) for name in modules}


@pytest.mark.parametrize("name", ["sound", *TUTORIAL])
def test_a_sound_plugin_passes(errors, name):
    assert errors[name] == set()


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_caught(errors, name):
    assert errors[name] == {MISTAKES[name][1]}

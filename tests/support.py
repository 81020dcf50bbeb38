"""What several test modules need."""

import re
import shlex
import types
from pathlib import Path

import numpy as np

import ckport

ROOT = Path(__file__).resolve().parent.parent
CORPUS = ROOT / "tests" / "corpus"


def bits(array):
    """What must be equal for two arrays to be the same to the last bit."""
    array = np.asarray(array)
    return array.dtype.name, array.shape, array.tobytes()


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def filled(place, value=1, format=None, names="abc", **options):
    """Save a small checkpoint whose tensors are full of `value`."""
    return ckport.save({name: np.full((4, 4), value, "f4") for name in names}, place, format=format, **options)


def plugin(register):
    """A plugin whose hook is the function `register`."""
    return types.SimpleNamespace(ckport_register=ckport.hookimpl(lambda registry: register(registry)))


def registry_with(register):
    return ckport.Registry([plugin(register)])


def snapshot(directory):
    """Every file beneath a directory, hidden ones too, with its bytes."""
    files = (file for file in Path(directory).rglob("*") if file.is_file())
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def blocks(page, language):
    """The code blocks of one language on a page of the docs."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def commands(page):
    """The words of each command in a page's shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]
